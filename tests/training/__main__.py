"""A trainer under FSDP2 publishes its weights, and a slower worker loads them, under Ctrl-C."""

import argparse

from .job import run_job

parser = argparse.ArgumentParser("python -m tests.training", description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help='a GPT-2 model, or "tiny"')
parser.add_argument("--steps", type=int, default=18)
options = parser.parse_args()

counts = run_job(options.model, options.steps, timeout=600 + 60 * options.steps)
print("The logits were equal after every get.")
print(*(f"{name}: {count}" for name, count in sorted(counts.items())), sep="\n")
