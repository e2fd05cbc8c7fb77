import pytest

from ..harness import ServerProcess


@pytest.fixture(scope="package")
def address():
    with ServerProcess("cli") as process:
        yield process.address


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("TENSORWIRE_TOKEN", raising=False)
