"""Replicas as Ray actors, and the tensor transport, on a real Ray with only loopback."""

import ast
import importlib.util

import pytest

from .harness import Process, run_script
from .hosts import as_root, needs

with_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")


@pytest.fixture(scope="module")
def driver():
    # All of Ray's processes end with the first of their namespace, however that ends.
    prefix = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
    with Process("-m", "tests.apps.replica_ray", prefix=prefix) as process:
        yield process
        process.tell()
        process.popen.wait(60)


@with_ray
@as_root
@needs("ip")
@pytest.mark.parametrize(
    "check",
    [
        "replicas_are_placed_restarted_and_stopped",
        "a_bad_start_says_why_and_holds_nothing",
        "tensors_cross_between_actors_on_our_lanes",
        "the_manuals_samples_run",
    ],
)
def test_on_ray(driver, check):
    driver.tell(check)
    if failure := ast.literal_eval(driver.line(150)):
        pytest.fail(failure)


def test_ray_is_needed_only_by_its_own_module():
    script = """
        from tensorwire import *
        assert "ray" not in sys.modules
        sys.modules["ray"] = None
        try:
            tw.ray
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "install the extra ray" in run_script(script)
