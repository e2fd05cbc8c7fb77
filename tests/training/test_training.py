"""The short form, which downloads nothing. `python -m tests.training` uses a real model."""

from ..optional import require
from .job import run_job

STEPS = 60


def test_a_slow_worker_has_the_trainers_logits_despite_interrupts():
    require("torch")
    require("transformers")
    counts = run_job("tiny", STEPS, timeout=150)
    assert counts["put"] == STEPS
    assert 3 <= counts["get"] < STEPS  # It has skipped versions.
    assert min(counts[f"interrupted {name}"] for name in ("put", "watch", "get")) > 0
