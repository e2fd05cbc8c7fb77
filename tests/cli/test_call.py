"""`call`, `describe`, `stats` and `health`, and what all commands share."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tensorwire as tw
from tensorwire.cli.exits import Failure
from tensorwire.cli.preview import show

from ..harness import MiB, Process, ServerProcess, eventually, run_script
from .shell import COMMAND, fails, on_terminal, own_port, run, succeeds


def test_help_imports_neither_grpc_nor_numpy():
    result = run("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "probe" in result.stdout
    assert imported & {"typer", "grpc", "numpy"} == {"typer"}


def test_a_call_takes_files_and_shows_or_saves_its_result(address, tmp_path):
    np.save(x := tmp_path / "x.npy", np.arange(9, dtype=np.float32) / 2)
    assert succeeds("call", f" grpc://{address} ", "top", f"x={x}", "k=5").splitlines() == [
        "values        float32 [5]  4 3.5 3 2.5 ...",
        "about.k       int          5",
        "about.labels  list [2]     'é' 'b'",
    ]
    succeeds("call", address, "top", f"x={x}", "--select", "values", "-o", x)
    assert np.load(x).tolist() == [4]


def test_fortran_order_and_big_endian_arrive_as_their_values(address, tmp_path):
    x = np.arange(60_000).reshape(200, 300)
    np.save(tmp_path / "f.npy", np.asfortranarray(x, ">f4"))
    (file := tmp_path / "f.npy").rename(file := tmp_path / "é f.NPY")
    succeeds("call", address, "inputs", f"x={file}", "-o", tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), x.astype("f4"), strict=True)


def test_the_preview_takes_extreme_values(capsys):
    show({"deep": np.ones([1] * 64), "huge": 10**5000, "n" * 5000: 1, "short": 2})
    deep, huge, long, short = capsys.readouterr().out.splitlines()
    assert deep.endswith("1]  1")
    assert huge.endswith("(16,610 bits)")
    assert len(long) > 5000 > len(short)
    with pytest.raises(Failure, match="limit of 1,024 characters"):
        show({"n" * MiB: [None] * 1000})


def test_streams_are_shown_or_saved_item_by_item(address, tmp_path):
    shown = succeeds("call", address, "frames", "n=2")
    assert shown == "0.frame  int16 [3]  0 0 0\n1.frame  int16 [3]  1 1 1\n"
    succeeds("call", address, "frames", "n=2", "-o", out := tmp_path / "out.npz")
    with np.load(out) as saved:
        assert {name: saved[name][0] for name in saved} == {"0.frame": 0, "1.frame": 1}


def test_a_two_way_method_takes_more_than_the_sockets_hold(address, tmp_path):
    np.save(x := tmp_path / "x.npy", np.ones(MiB))
    shown = succeeds("call", address, "doubled", "--lane", "tcp", *["--send", x] * 12, "--send", 4)
    assert shown.count("2 2 2 2 ...") == 12
    assert shown.endswith("12  int  8\n")


def test_an_item_that_cannot_be_sent_ends_the_stream(address):
    assert "nesting" in fails(2, "call", address, "doubled", "--send", "[" * 40 + "]" * 40)


def test_a_stream_that_fails_writes_nothing(address, tmp_path):
    error = fails(1, "call", address, "frames", "n=2", "fail=true", "-o", tmp_path / "out.npz")
    assert "ValueError: no more frames" in error
    assert not os.listdir(tmp_path)


def test_an_output_that_cannot_be_written_stops_the_call_before_it_runs(address, tmp_path):
    with tw.connect(address) as client:
        before = client.call("runs")
        assert "no folder" in fails(2, "call", address, "inputs", "-o", tmp_path / "no/x.npz")
        assert client.call("runs") == before


def test_a_full_disk_leaves_the_old_file(address, tmp_path_factory):
    np.save(x := tmp_path_factory.mktemp("full") / "x.npy", np.ones(MiB))
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
        from tensorwire.cli.main import app
        sys.stderr = sys.stdout
        sys.argv[1:] = "call", "{address}", "inputs", "x={x}", "-o", "{x}", "--lane", "tcp"
        print(app())
    """
    assert run_script(script) == f"error: cannot write {x}: File too large\n1"
    assert os.listdir(x.parent) == ["x.npy"]
    assert np.load(x).sum() == MiB


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_call_quietly(address, tmp_path, capfd, number):
    arguments = "call", address, "frames", "n=9999", "pause=0.01", "-o", tmp_path / "out.npz"
    with tw.connect(address) as client, Process(COMMAND, *arguments) as process:
        eventually(lambda: all(client.stats()["calls"] for _ in range(200)), 30)
        process.popen.send_signal(number)
        assert process.popen.wait(30) == 130
        eventually(lambda: not client.stats()["calls"])
    assert not os.listdir(tmp_path)
    assert not capfd.readouterr().err.strip()


def test_errors_are_one_line_with_their_own_codes(address):
    assert "no method" in fails(7, "call", address, "nothing")
    assert "needs the input" in fails(2, "call", address, "top")
    assert "tensorwire call --help" in fails(2, "call", address)
    assert "is not an address" in fails(2, "describe", "a b")
    with own_port() as closed:
        assert f"cannot connect to {closed}" in fails(3, "stats", closed)


def test_a_servers_text_stays_text_on_a_terminal(address):
    escaped = r"[bold]x[/bold] \x1b[31mred\x1b]0;title\x07 :smile:"
    call = "call", address, "nasty"
    for arguments in (call, (*call, "fail=true"), ("describe", address)):
        screen = on_terminal(*arguments, env={"COLUMNS": "200"})
        assert escaped in screen
        assert "\x07" not in screen


def test_describe_shows_signatures(address):
    assert re.search(
        r"top\(x, k=\.\.\.\)\n  kind call.*\n  The k largest", succeeds("describe", address)
    )
    assert (
        json.loads(succeeds("describe", address, "--json"))["methods"]["frames"]["kind"] == "stream"
    )


def test_stats_shows_what_each_peer_holds(address):
    with tw.connect(address) as client:
        kept = client.call("inputs", {"x": np.ones(3 * MiB, np.uint8)})
        assert re.search(rf"\b{os.getpid()}\b.* shared_out +3 MiB", succeeds("stats", address))
        del kept


def test_health_survives_an_answer_that_does_not_parse():
    check = {"Check": grpc.unary_unary_rpc_method_handler(lambda request, context: b"\xff")}
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(
            pool, [grpc.method_handlers_generic_handler("grpc.health.v1.Health", check)]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            assert "does not parse" in fails(3, "health", f":{port}")
        finally:
            server.stop(0).wait()


def test_health_needs_no_token_and_notices_a_frozen_server():
    with ServerProcess("cli", token="secret") as server:
        assert succeeds("health", server.address) == "ready\n"
        server.popen.send_signal(signal.SIGSTOP)
        assert "no answer in 0.2 s" in fails(3, "health", server.address, "--timeout", "200ms")
