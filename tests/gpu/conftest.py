import os

import pytest
import tensorwire as tw

from ..harness import ServerProcess


@pytest.fixture(scope="package", autouse=True)
def violations(tmp_path_factory):
    file = tmp_path_factory.mktemp("gpu") / "violations"
    file.touch()
    os.environ["GPU_VIOLATIONS"] = str(file)
    return file


@pytest.fixture(autouse=True)
def no_violations(violations):
    yield
    found = violations.read_text()
    violations.write_text("")
    assert not found


@pytest.fixture(scope="package")
def server(violations):
    with ServerProcess("gpu", store=["1GiB"]) as process:
        yield process


@pytest.fixture
def shm(server):
    with tw.connect(server.address) as client:
        yield client
