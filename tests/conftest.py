import gc
import signal
from uuid import uuid4

import pytest
import tensorwire as tw
from hypothesis import HealthCheck, settings
from tensorwire.client.lanes import LANES

pytest.register_assert_rewrite("tests.harness", "tests.peers.rogue")

from .harness import ServerProcess  # noqa: E402
from .readers import any_store  # noqa: E402, F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=100,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell ignores Ctrl-C in a background job, and the processes that the tests start would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=LANES)
def lane(request):
    """A new lane joins every test that takes this, by being in LANES."""
    return request.param


@pytest.fixture(scope="session")
def server():
    with ServerProcess(store=["2GiB", 2]) as process:
        yield process


@pytest.fixture
def client(server, lane):
    with tw.connect(server.address, lane=lane) as client:
        yield client


@pytest.fixture
def key():
    """A name for counters and gates on the shared server."""
    return uuid4().hex


@pytest.fixture
def no_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()
