"""`serve`, and `put`, `get`, `ls` and `rm` against it."""

import json
import signal
import zlib

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tensorwire as tw
from tensorwire.cli import safetensors_format

from .shell import Serving, fails, on_terminal, succeeds


def test_a_file_goes_through_a_store_unchanged(tmp_path):
    weights = {"w": np.arange(70_000).astype(ml_dtypes.bfloat16), "../b": np.ones((2, 3), "f4")}
    safetensors.numpy.save_file(weights, file := tmp_path / "mon modèle.SAFETENSORS")
    with Serving("--address", ":0") as server:
        at, out = server.address, tmp_path / "out.safetensors"
        assert "version 7: 2 tensors" in succeeds("put", at, "policy", file, "--version", 7)
        assert "would not rise" in fails(2, "put", at, "policy", file, "--version", 7)
        assert "sending" in on_terminal("put", at, "policy", file)
        np.savez(empty := tmp_path / "empty.npz")
        assert "holds no tensors" in fails(2, "put", at, "policy", empty)
        assert json.loads(succeeds("ls", at, "--json"))["policy"]["version"] > 7
        assert "bfloat16  [70000]" in succeeds("ls", at, "policy")
        succeeds("get", at, "policy", "-o", out)
        succeeds("rm", at, "policy")
        fails(7, "get", at, "policy")
    back = safetensors.numpy.load_file(out)
    assert back.keys() == weights.keys()
    for name, array in weights.items():
        np.testing.assert_array_equal(back[name], array, strict=True)


def test_flags_change_only_their_own_settings_and_sigterm_ends_well(tmp_path):
    (token := tmp_path / "token").write_text("secret\r\n", "utf-8-sig")
    with Serving("tests.apps.cli:server", "--token-file", token, "--no-data-port") as server:
        fails(4, "describe", server.address)
        with tw.connect(server.address, token="secret") as client:
            assert client.describe()["limits"]["max_memory"] == 3 << 30
        server.popen.send_signal(signal.SIGTERM)
        assert server.popen.wait(30) == 0


def test_serve_runs_workers_from_a_file(tmp_path):
    (app := tmp_path / "my-app.py").write_text(
        "import os, time, tensorwire as tw\n"
        "server = tw.Server()\n"
        "server.method(lambda: time.sleep(0.05) or os.getpid(), name='pid')\n"
    )
    with Serving(app, "--address", ":0", "--workers", 2) as server:
        with tw.connect(server.address) as client:
            calls = [client.submit("pid") for _ in range(8)]
            assert len({call.result() for call in calls} - {server.pid}) == 2
        server.popen.terminate()
        assert server.popen.wait(30) == 0
    assert "a store belongs to one server" in fails(2, "serve", "--workers", 2)


def test_a_file_over_2_gib_comes_back_the_same(tmp_path):
    source, copy = tmp_path / "large.npy", tmp_path / "copy.safetensors"
    array = np.lib.format.open_memmap(source, "w+", np.uint8, (2**31 + 5,))  # A sparse file.
    array[:: 2**26] = np.arange(1, 34)
    array.flush()
    with Serving("--address", ":0") as server:
        succeeds("put", server.address, "k", source)
        succeeds("get", server.address, "k", "-o", copy)
    assert zlib.crc32(safetensors_format.load(copy)[0]["large"]) == zlib.crc32(array)
    copy.unlink()


def test_serve_names_what_is_wrong(tmp_path):
    (app := tmp_path / "broken.py").write_text("\n1 / 0\n")
    assert f"division by zero ({app}, line 2)" in fails(1, "serve", app)
    assert "it has: server" in fails(2, "serve", "tests.apps.cli:other")
    assert "is empty" in fails(2, "serve", "--address", ":0", env={"TENSORWIRE_TOKEN": ""})


@pytest.mark.parametrize(
    ("flags", "kept", "limit"),
    [(("--keep", 3), [1, 2, 3], "1 MiB"), (("--store", "2MiB"), [2, 3], "2 MiB")],
)
def test_a_flag_changes_one_setting_of_the_applications_store(tmp_path, flags, kept, limit):
    (app := tmp_path / "app.py").write_text(
        "import tensorwire as tw\n"
        "server = tw.Server(':0', store=tw.Store('1MiB', keep=2))\n"
        "server.store.put('loaded', 'at import')\n"
    )
    with Serving(app, *flags) as server, tw.connect(server.address) as client:
        assert client.get("loaded") == "at import"
        for version in range(3):
            client.put("k", version, version=version + 1)
        assert client.keys()["k"]["versions"] == kept
        with pytest.raises(tw.ResourceExhaustedError, match=f" of {limit} in use"):
            client.put("large", np.ones(3 << 20, np.uint8))
