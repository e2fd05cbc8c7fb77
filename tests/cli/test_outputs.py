"""Writing changes no file but the one that is named, whichever option names it."""

import io
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import tensorwire as tw
from tensorwire.cli.exits import Failure
from tensorwire.cli.writing import TensorFile

from .shell import COMMAND, succeeds

X = np.arange(100_000, dtype=np.float32)  # More than a pipe holds.
LOADERS = {
    ".npy": lambda data: np.load(io.BytesIO(data)),
    ".npz": lambda data: np.load(io.BytesIO(data))["x"],
    ".safetensors": lambda data: safetensors.numpy.load(data)["x"],
}


@pytest.fixture
def address(server):
    """The suite's server, which has a store."""
    return server.address


@pytest.fixture
def stored(address, key):
    with tw.connect(address) as client:
        client.put(key, {"x": X})
        yield key
        client.delete(key)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("command", ["get", "call", "probe"])
def test_a_link_is_replaced_and_not_its_target(address, stored, tmp_path, command, link):
    arguments, name, magic = {
        "get": ([stored, "-o"], "x.npz", b"PK"),
        "call": (["echo", "value=1", "-o"], "x.npy", b"\x93NUMPY"),
        "probe": (["--size", "1kB", "--duration", "10ms", "--plot"], "x.png", b"\x89PNG"),
    }[command]
    (blob := tmp_path / "blob").write_text("old")
    blob.chmod(0o600)
    link(blob, output := tmp_path / name)
    succeeds(command, address, *arguments, output)
    assert blob.read_text() == "old"
    assert output.read_bytes().startswith(magic)
    assert output.lstat().st_mode == blob.stat().st_mode
    assert set(tmp_path.iterdir()) == {blob, output}


@pytest.mark.parametrize("target", ["gone", "no folder/gone", "x.npy"])
def test_a_link_that_leads_nowhere_is_replaced_too(tmp_path, target):
    (output := tmp_path / "x.npy").symlink_to(target)
    TensorFile(output).save(X)
    np.testing.assert_array_equal(np.load(output), X)
    assert list(tmp_path.iterdir()) == [output]


def test_a_link_to_a_read_only_file_becomes_a_file_that_can_be_written_again(tmp_path):
    (blob := tmp_path / "blob").touch(0o400)
    (output := tmp_path / "x.npy").symlink_to(blob)
    TensorFile(output).save(X)
    assert (blob.stat().st_size, output.lstat().st_mode & 0o777) == (0, 0o600)


def test_a_link_to_a_folder_is_followed_on_the_way_and_refused_at_the_end(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (link := tmp_path / "link.npy").symlink_to(folder)
    TensorFile(link / "x.npy").save(X)
    np.testing.assert_array_equal(np.load(folder / "x.npy"), X)
    with pytest.raises(Failure, match="it is a folder"):
        TensorFile(link)


@pytest.mark.parametrize("suffix", LOADERS)
def test_a_pipe_or_device_is_written_to_and_stays(tmp_path, suffix):
    os.mkfifo(pipe := tmp_path / f"pipe{suffix}")
    output = TensorFile(pipe)
    with ThreadPoolExecutor(1) as reader:
        data = reader.submit(pipe.read_bytes)
        output.save({"x": X})
    np.testing.assert_array_equal(LOADERS[suffix](data.result()), X)
    (null := tmp_path / f"null{suffix}").symlink_to(os.devnull)
    TensorFile(null).save({"x": X})
    assert pipe.is_fifo()
    assert null.is_char_device()


def test_standard_output_gets_the_file_and_nothing_else(address, stored, tmp_path):
    get = [COMMAND, "get", address, stored, "-o"]
    piped = subprocess.run([*get, "/dev/stdout"], capture_output=True, check=True)
    np.testing.assert_array_equal(LOADERS[".safetensors"](piped.stdout), X)
    assert piped.stderr.startswith(b"wrote /dev/stdout")

    (link := tmp_path / "stdout.npz").symlink_to("/dev/stdout")
    (log := tmp_path / "log").write_bytes(b"old")
    with log.open("ab") as file:
        subprocess.run([*get, link], stdout=file, check=True)
    assert log.read_bytes().startswith(b"old")
    np.testing.assert_array_equal(LOADERS[".npz"](log.read_bytes()[3:]), X)
