"""The short form: each target's seeds, the inputs that once failed, and seeded mutations."""

import pytest

from ..gpu import fake
from ..harness import run_script
from . import TARGETS

_SCRIPT = """
from tests.fuzz.oracle import run_seeded
{}
run_seeded(sys.argv[1], int(sys.argv[2]))
"""


def findings(target, folder, count=500, fault=""):
    return run_script(_SCRIPT.format(fault), target, count, env={"TMPDIR": str(folder)})


@pytest.mark.parametrize("target", TARGETS)
def test_mutated_inputs_are_decoded_or_refused(target, tmp_path):
    if target == "session" and (reason := fake.why_not()):
        pytest.skip(reason)
    assert findings(target, tmp_path) == ""


def test_a_missing_check_is_found(tmp_path):
    fault = "from tensorwire.transport import plan; plan._check_place = lambda *_: None"
    assert "Traceback" in findings("frames", tmp_path, fault=fault)
