"""The short forms. `python -m tests.soak` is the long one."""

import itertools
import re
import subprocess
import sys

import pytest

from ..harness import ROOT
from .client import KINDS, PATHS
from .conductor import FAULTS, soak


@pytest.mark.timeout(600)
def test_traffic_under_every_fault_stays_right_and_level():
    summary = "\n".join(soak(operations=12_000, faults=len(FAULTS), seed=0, haste=10))
    assert f"faults: {len(FAULTS)} " in summary
    for name in (*KINDS, *set(itertools.chain(*PATHS)), "interrupted:"):
        assert re.search(rf"\s{name} [1-9]", summary), name


def test_nothing_is_reused_while_a_view_of_it_lives():
    """In a process of its own, because it forks, and changes the library's periods."""
    model = [sys.executable, "-m", "tests.soak.model", "30", "0"]
    assert subprocess.run(model, cwd=ROOT, timeout=170).returncode == 0
