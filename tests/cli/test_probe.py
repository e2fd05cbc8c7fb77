"""The probe finds the step that fails, says how to mend it, and measures what works."""

import json
import re

import numpy as np
import pytest
import tensorwire as tw
import trustme
from tensorwire.client import probe
from tensorwire.client.lanes import LANES
from tensorwire.client.probe_host import describe_host
from tensorwire.client.probe_report import Probe, Workload
from tensorwire.transport import builtin
from tensorwire.transport.deadline import NEVER

from ..gpu import fake
from ..harness import GiB, ServerProcess, run_script
from ..hosts import as_root, hosts, needs
from .shell import fails, on_terminal, own_port, run, succeeds

QUICK = "--size", "1kB", "--duration", "10ms"


def failed_step(address, timeout=10, **options):
    examination = Probe(address, options, timeout)
    with pytest.raises(tw.Error):
        examination.examine()
    (step,) = (step for step in examination.report.steps if step.status == "failed")
    return f"{step.name}: {step.detail}"


def test_by_default_it_measures_every_lane_of_its_own_server():
    shown = succeeds("probe", env={"FORCE_COLOR": "1"})
    assert "\nlane: shm\n" in shown
    assert re.findall(r"^  (\w+) +1 KiB( +[\d,.]+){6}$", shown, re.M)[-1][0] == "grpc"
    assert re.findall(r"^  (\w+),? +16 MiB", shown, re.M) == [*LANES]
    assert "\x1b" not in shown


def test_it_fits_80_columns_and_honours_no_color(address):
    assert "\x1b[32m" in on_terminal("probe", address, *QUICK)
    screen = on_terminal("probe", address, *QUICK, env={"NO_COLOR": "1"})
    assert not re.search(r"\x1b\[[\d;]*3\dm", screen)
    lines = re.sub(r"\x1b\[[\d;?]*\w", "", screen).splitlines()
    assert max(map(len, lines)) <= 80


def test_a_workload_is_measured_as_given_and_runs_no_handler(address, tmp_path):
    np.savez(like := tmp_path / "like.npz", a=np.ones((3, 5), ">f4"), b=np.ones(4, bool), c=1.0)
    workload = "--size", "600kB", "--like", like, "--clients", 2, "--rate", 50, "--duration", 0.1
    with tw.connect(address) as client:
        before = client.call("runs")
        shown = succeeds("probe", address, *workload, "--json", "--plot", tmp_path / "p.PNG")
        assert client.call("runs") == before
    report = json.loads(shown)
    assert (report["lane"], report["error"]) == ("shm", None)
    rows = [(row["lane"], row["bytes"], row["tensors"]) for row in report["measurements"]]
    assert rows == [(lane, *load) for lane in LANES for load in ((600_000, 1), (72, 3))]
    assert all(2 <= row["calls"] <= 10 for row in report["measurements"])
    assert (tmp_path / "p.PNG").read_bytes().startswith(b"\x89PNG")


def test_demands_have_exit_codes_of_their_own(address):
    succeeds("probe", address, *QUICK, "--require-lane", "SHM", "--max-p99", "1 min")
    on_tcp = "probe", address, *QUICK, "--lane", "tcp"
    assert "shm lane is not in use" in fails(5, *on_tcp, "--require-lane", "shm")
    assert "the limit is 0.001 ms" in fails(6, *on_tcp, "--max-p99", "1us")
    assert "is not a time" in fails(2, "probe", "--max-p99", "5")
    assert "max_memory" in fails(1, "probe", address, "--size", "9 TiB")


def test_json_is_whole_when_nothing_listens():
    with own_port() as closed:
        result = run("probe", closed, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["lane"]) == (3, None)
    assert [step["status"] for step in report["steps"]] == ["ok", "failed", *["skipped"] * 3]
    assert "nothing listens" in report["error"]


def test_a_port_that_is_not_grpc_is_named_as_such():
    with own_port(listening=True) as silent:
        assert "stays silent" in failed_step(silent, timeout=0.1)
    with tw.Server(":0", metrics_port=0) as server:
        assert "does not speak gRPC" in failed_step(server.metrics_address)
    assert "name lookup: cannot look up" in failed_step("a..b")


def test_each_fault_of_tls_and_tokens_has_its_own_advice(address, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    cert, key, ca = files = [str(tmp_path / name) for name in ("cert", "key", "ca")]
    blobs = issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem
    for blob, file in zip(blobs, files, strict=True):
        blob.write_to_path(file)
    good = tw.TLS(*files)
    assert "TLS: the server has no TLS" in failed_step(address, tls=good)
    with ServerProcess("cli", tls=files, token="secret") as server:
        for options, advice in (
            ({}, "TLS: the server uses TLS"),
            ({"tls": tw.TLS()}, "TLS: the server's certificate is refused: unable to get"),
            ({"tls": tw.TLS(*files, "other.test")}, "not valid for 'other.test'"),
            ({"tls": tw.TLS(ca=ca)}, "wants a client certificate"),
            ({"tls": good}, "authentication: the server wants a token"),
            ({"tls": good, "token": "wrong"}, "authentication: the server refused the token"),
        ):
            assert advice in failed_step(server.address, **options)
        flags = server.address, "--tls-ca", ca, "--tls-cert", cert, "--tls-key", key
        fails(4, "probe", *flags)
        shown = succeeds("probe", *flags, *QUICK, env={"TENSORWIRE_TOKEN": "secret"})
    assert "TLSv1.3, certificate verified" in shown
    assert "secret" not in shown


@as_root
@needs("ip", "nft")
def test_between_hosts_it_says_how_to_get_each_lane():
    with hosts(2) as (far, near):
        far.drop("tcp dport 7879")
        settings = {"prefix": far.prefix, "insecure": True, "data_port": 7879}
        with ServerProcess("cli", far.ip, **settings):
            shown = succeeds("probe", far.ip, *QUICK, prefix=near.prefix)
            token = {"TENSORWIRE_TOKEN": "secret"}
            assert "or --insecure" in fails(2, "probe", far.ip, prefix=near.prefix, env=token)
    assert "\nlane: grpc\n" in shown
    assert re.search(r"shm +not used .*share a folder and set socket_dir", shown)
    assert re.search(r"tcp +not used .*fixed data_port, and let it through", shown)


def measured_with_echo(echo):
    with tw.Server(":0") as server:
        server._service.find(builtin.ECHO).function = echo
        examination = Probe(server.address, {"lane": "grpc"}, 10)
        examination.examine()
        examination.measure(Workload([probe.Payload.of_size(5000)], 0.01))
    (row,) = examination.report.measurements
    return row


def test_the_bytes_of_an_earlier_call_do_not_pass():
    first = {}
    row = measured_with_echo(lambda payload: first.setdefault(len(payload), payload))
    assert "came back changed" in row.error


def test_a_server_without_an_echo_still_gets_a_round_trip_time():
    def refuse(payload):
        raise tw.UnsupportedError("there is no echo")

    row = measured_with_echo(refuse)
    assert (row.bytes, row.error) == (0, "")
    assert row.p50 > 0


def test_at_a_fixed_rate_a_slow_call_counts_against_those_behind_it():
    times = iter([0, 0, 0, 5.0])
    timing = probe.measure([lambda _: next(times, 0)], probe.Pace(1.0, rate=10), NEVER)
    assert timing.p50 > 4


def test_a_device_is_checked_and_used():
    assert "is not a device" in fails(2, "probe", "--device", "tpu")
    if reason := fake.why_not():
        pytest.skip(reason)
    script = """
        from tests.gpu import rig
        from tensorwire.cli.main import app
        sys.argv[1:1] = "probe --device cuda --size 1MB --duration 10ms --json".split()
        sys.exit(app())
    """
    with ServerProcess("gpu") as server:
        report = json.loads(run_script(script, server.address))
    assert report["gpu_lane"] == "cuda-ipc"
    assert report["client"]["gpus"]
    assert all(row["calls"] for row in report["measurements"])


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        ({"cpu.max": "150000 100000", "memory.max": GiB}, (1.5, GiB)),
        ({"cpu.max": "max 100000", "memory.max": "max"}, (None, None)),
        ({"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, (0.5, None)),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, (None, None)),
    ],
)
def test_container_limits_are_found(tmp_path, files, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "0::/"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    host = describe_host(tmp_path)
    assert (host["cpu_limit"], host["memory_limit"]) == limits
