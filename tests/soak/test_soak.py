"""The short forms. `python -m tests.soak` is the long one."""

import subprocess
import sys

import pytest

from ..harness import ROOT
from .conductor import FAULTS, soak


@pytest.mark.timeout(600)
def test_traffic_under_every_fault_stays_right_and_level():
    summary = soak(operations=12_000, faults=len(FAULTS), seed=0, haste=10)
    assert f"faults: {len(FAULTS)} " in "\n".join(summary)


def test_nothing_is_reused_while_a_view_of_it_lives():
    """In a process of its own, because it forks, and changes the library's periods."""
    model = [sys.executable, "-m", "tests.soak.model", "30", "0"]
    assert subprocess.run(model, cwd=ROOT, timeout=170).returncode == 0
