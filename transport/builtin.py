"""The methods that every server has."""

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
# What our own clients use: a put in pieces or in a vault, and a get of the bare value.
PUT_PIECES = PREFIX + "put_pieces"
PUT_PACKED = PREFIX + "put_packed"
UPLOAD = PREFIX + "upload"
READ = PREFIX + "read"


class Change(NamedTuple):
    """A version of a key, as `watch` gives it."""

    key: str
    version: int
    nbytes: int


def expect(kind: type[T], result: object) -> T:
    """The result of one of these methods, which a faulty server may have got wrong."""
    if not isinstance(result, kind):
        fault = f"the server sent {type(result).__name__} where {kind.__name__} belongs"
        raise of_call(InvalidArgumentError(fault, may_have_run=True))
    return result


def to_change(item: Any) -> Change:
    get = expect(dict, item).get
    return Change(expect(str, get("key")), expect(int, get("version")), expect(int, get("nbytes")))
