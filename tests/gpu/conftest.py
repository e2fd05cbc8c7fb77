import os

import numpy as np
import pytest
import tensorwire as tw

from ..harness import ServerProcess


def _is_readable(array):
    """Asks the kernel to read the first byte, which fails where this process would crash."""
    reader, writer = os.pipe()
    try:
        os.write(writer, array[(*[slice(1)] * array.ndim, ...)].reshape(1).view(np.uint8)[:1])
        return True
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)


def _safe_repr(array):
    if array.size and not array.dtype.hasobject and not _is_readable(array):
        return f"<array on a GPU: {array.dtype} {array.shape}>"
    with np.printoptions(override_repr=None):
        return repr(array)


def pytest_runtest_makereport():
    """A traceback prints arguments, and the library describes GPU memory by NumPy arrays."""
    np.set_printoptions(override_repr=_safe_repr)


@pytest.fixture(scope="package", autouse=True)
def violations(tmp_path_factory):
    file = tmp_path_factory.mktemp("gpu") / "violations"
    file.touch()
    os.environ["FAKE_CUDA_VIOLATIONS"] = str(file)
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
