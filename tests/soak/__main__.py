"""Mixed traffic while processes are killed, stopped, paused and forked; then the memory model."""

import argparse
import subprocess
import sys
import time

from ..harness import ROOT
from .conductor import Failure, soak

parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
parser.add_argument("--operations", type=int, default=1_000_000, help="to complete, at least")
parser.add_argument("--faults", type=int, default=240)
parser.add_argument("--seed", type=int, default=0, help="of operations and faults, not of timing")
parser.add_argument("--haste", type=float, default=1, help="divides the library's idle periods")
parser.add_argument("--examples", type=int, default=300, help="of the model, of 50 steps each")
options = parser.parse_args()

start = time.monotonic()
try:
    print(*soak(options.operations, options.faults, options.seed, options.haste), sep="\n")
    print(f"traffic: {time.monotonic() - start:.0f} s", flush=True)
    model = [sys.executable, "-m", "tests.soak.model", str(options.examples), str(options.seed)]
    if options.examples and subprocess.run(model, cwd=ROOT).returncode:
        raise Failure("the model and the library disagree")
except Failure as failure:
    sys.exit(f"{failure}\nFAILED with seed {options.seed}")
print(f"passed in {time.monotonic() - start:.0f} s with seed {options.seed}", flush=True)
