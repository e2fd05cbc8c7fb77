"""The basic methods, in a process where memfd_create is refused as a sandbox would."""

import os

from .basic import register  # noqa: F401


def refuse(*arguments):
    raise PermissionError("memfd_create is not permitted")


os.memfd_create = refuse
