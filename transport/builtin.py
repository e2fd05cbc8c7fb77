"""The methods that every server has."""

from typing import NamedTuple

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
