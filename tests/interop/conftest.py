import pytest

from ..harness import ServerProcess


@pytest.fixture(scope="package")
def server():
    with ServerProcess("interop") as process:
        yield process
