"""The methods that every server has."""

import contextlib
import operator
from typing import Any, NamedTuple, TypeVar

from .errors import InvalidArgumentError, of_call

T = TypeVar("T")

PREFIX = "tensorwire."
DESCRIBE = PREFIX + "describe"
STATS = PREFIX + "stats"
ECHO = PREFIX + "echo"
FILL = PREFIX + "fill"

PUT = PREFIX + "put"
GET = PREFIX + "get"
INSPECT = PREFIX + "inspect"
KEYS = PREFIX + "keys"
DELETE = PREFIX + "delete"
WATCH = PREFIX + "watch"
# What our own clients use: a put in pieces or in a vault, a get of the bare value, and a wait for
# one change.
PUT_PIECES = PREFIX + "put_pieces"
PUT_PACKED = PREFIX + "put_packed"
UPLOAD = PREFIX + "upload"
READ = PREFIX + "read"
NEXT_CHANGE = PREFIX + "next_change"

WRITE_ID_SIZE = 16  # A client gives each put and delete an id of this many random bytes.
MAX_ABANDONED = 256  # How many ids of earlier writes one write may carry.


class Change(NamedTuple):
    """A version of a key, as `watch` gives it."""

    key: str
    version: int
    nbytes: int


def parse_version(version: Any) -> int | None:
    """The `version` of a put. It is None if the store is to pick one."""
    if version is None:
        return None
    with contextlib.suppress(TypeError):
        if not isinstance(version, bool) and 0 <= (number := operator.index(version)) < 1 << 63:
            return number
    raise InvalidArgumentError("a version must be an int from 0 to 2**63 - 1")


def expect(kind: type[T], result: object) -> T:
    """The result of one of these methods, which a faulty server may have got wrong."""
    if not isinstance(result, kind):
        fault = f"the server sent {type(result).__name__} where {kind.__name__} belongs"
        raise of_call(InvalidArgumentError(fault, may_have_run=True))
    return result


def to_change(reply: Any) -> tuple[int, Change] | None:
    """The stamp and the change in a reply of NEXT_CHANGE."""
    if reply is None:
        return None
    get = expect(dict, reply).get
    stamp, version, nbytes = (expect(int, get(name)) for name in ("stamp", "version", "nbytes"))
    return stamp, Change(expect(str, get("key")), version, nbytes)
