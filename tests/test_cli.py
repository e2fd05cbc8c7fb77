"""The command, as a user runs it."""

import re
import subprocess
import sys
from pathlib import Path

from tensorwire.client.lanes import LANES


def tensorwire(*arguments):
    command = Path(sys.executable).with_name("tensorwire")
    return subprocess.run([command, *arguments], capture_output=True, text=True, timeout=60)


def test_probe_measures_every_lane_of_its_own_server():
    result = tensorwire("probe")
    assert (result.returncode, result.stderr) == (0, "")
    assert "\nlane: shm\n" in result.stdout
    assert re.findall(r"^(\w+) +16 MiB +[\d,]+ +[\d,]+ +[\d.]+$", result.stdout, re.M) == [*LANES]


def test_probe_takes_an_address(server):
    assert f"server: {server.address}\nlane: shm\n" in tensorwire("probe", server.address).stdout


def test_an_error_is_one_line():
    result = tensorwire("probe", "127.0.0.1:1")
    assert result.returncode == 1
    assert re.fullmatch(r"error: cannot connect to 127.0.0.1:1: .*\n", result.stderr)
