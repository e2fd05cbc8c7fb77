"""Keeps the peers off the network: some contact outside addresses by default."""

import os
import sys

_OUTER_NAMESPACE = "BENCHMARKS_OUTER_NAMESPACE"
# iceoryx2 leaves files in these folders when it is killed. They end with the mount namespace.
_HIDE_LEFTOVERS = (
    "mount -t tmpfs tmpfs /dev/shm && mkdir -p /tmp/iceoryx2 && mount -t tmpfs tmpfs /tmp/iceoryx2"
)


def isolate() -> None:
    """Start this command again in a network namespace with only loopback, unless it is in it."""
    current = os.readlink("/proc/self/ns/net")
    if os.environ.setdefault(_OUTER_NAMESPACE, current) != current:
        return
    unshare = ["unshare", "-n", "-m"] if os.geteuid() == 0 else ["unshare", "-r", "-n", "-m"]
    script = (
        'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && ' + _HIDE_LEFTOVERS + ' && exec "$@"'
    )
    command = [sys.executable, *sys.orig_argv[1:]]
    try:
        os.execvp("unshare", [*unshare, "sh", "-c", script, "sh", *command])
    except FileNotFoundError:
        sys.exit("the peers run only in a network namespace: install unshare (util-linux)")
