"""The basic methods, in a process where memfd_create is refused as a sandbox would."""

from tensorwire.transport.memory import libc

from .basic import register  # noqa: F401


def refuse(*arguments):
    raise PermissionError("memfd_create is not permitted")


libc.memfd_create = refuse
