"""Hosts for tests: network namespaces of our own, on a bridge in one more namespace."""

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from uuid import uuid4

import pytest


def _can_make_namespaces():
    return os.geteuid() == 0 and subprocess.run(["unshare", "-n", "true"]).returncode == 0


as_root = pytest.mark.skipif(
    not (shutil.which("unshare") and _can_make_namespaces()),
    reason="namespaces and user ids need root",
)


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {missing}")


@dataclass
class Host:
    name: str
    ip: str = ""

    @property
    def prefix(self):
        return "ip", "netns", "exec", self.name

    def run(self, command, stdin=None):
        subprocess.run([*self.prefix, *command.split()], input=stdin, text=True, check=True)

    def drop(self, match=""):
        """Silently drop incoming packets: those that match, or all."""
        chain = f"chain input {{ type filter hook input priority 0; {match} drop; }}"
        self.run("nft -f -", f"table inet cut {{\n{chain}\n}}\n")

    def restore(self):
        self.run("nft flush ruleset")


@contextlib.contextmanager
def hosts(count):
    tag = f"tw-{uuid4().hex[:8]}"
    switch = Host(tag)
    members = [Host(f"{tag}-{n}", f"10.77.0.{n + 1}") for n in range(count)]
    with contextlib.ExitStack() as cleanup:
        for host in (switch, *members):
            subprocess.run(["ip", "netns", "add", host.name], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", host.name], check=True)
        switch.run("ip link add lan up type bridge")
        for n, host in enumerate(members):
            switch.run(f"ip link add port{n} type veth peer name eth0 netns {host.name}")
            switch.run(f"ip link set port{n} master lan up")
            host.run(f"ip address add {host.ip}/24 dev eth0")
            host.run("ip link set eth0 up")
            host.run("ip link set lo up")
        yield members
