"""The store's operations as calls, for both clients."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from ..protos import tensorwire_pb2 as pb
from ..transport import builtin, selection
from ..transport.device import DeviceLike
from ..transport.errors import Error, of_call
from ..transport.keywords import check_keywords
from ..transport.packed import pack
from ..transport.targets import Targets
from ..transport.upload import Upload
from .call import DUPLEX, END, UNARY, Call, Inputs, Options
from .lanes.lane import Lane

NewCall = Callable[[pb.CallKind, str, Inputs, Options], Call]


class GetOptions(TypedDict, total=False):
    version: int | None
    """The default is the newest."""
    select: Any
    """Names, a mapping of names to slices, or the slices of a value that is one tensor."""
    into: Any
    """A torch module to load, or tensors to fill. It must have every one that is selected."""
    framework: str | None
    device: DeviceLike | None
    copy: bool
    """False shares the store's GPU memory in place. Nothing may write to it then."""
    timeout: float | None


def get(new_call: NewCall, key: str, options: GetOptions) -> Call:
    check_keywords(options, GetOptions)
    rest: Any = dict(options)
    try:
        select = rest.pop("select", None)
        inputs = {
            "key": key,
            "version": rest.pop("version", None),
            "select": selection.to_wire(select),
            "copy": bool(rest.pop("copy", True)),
        }
        if rest.get("into") is not None:
            rest["into"] = Targets(rest["into"], exhaustive=True, partial=select is not None)
    except Error as error:
        of_call(error)
        raise
    return new_call(UNARY, builtin.READ, inputs, rest)


def put(
    new_call: NewCall, lane: Lane | None, key: str, value: Any, timeout: float | None
) -> tuple[Call, Callable[[], int] | None]:
    """The call, and the blocking step that completes it, unless that is just its `complete`."""
    try:
        if packed := _pack(lane, key, value):
            inputs, copy = packed
            call = new_call(UNARY, builtin.PUT_PACKED, {"key": key, **inputs}, {"timeout": timeout})
            return call, copy and functools.partial(_copy_and_call, copy, call)
        upload = Upload(value)
        inputs = {"key": key, "size": upload.size}
        if upload.is_small:
            inputs["items"] = list(upload.items())
            return new_call(UNARY, builtin.PUT_PIECES, inputs, {"timeout": timeout}), None
    except Error as error:
        of_call(error)
        raise
    inputs["nbytes"] = upload.nbytes
    call = new_call(DUPLEX, builtin.UPLOAD, inputs, {"timeout": timeout})
    return call, functools.partial(feed, call, upload.items())


def _pack(
    lane: Lane | None, key: str, value: Any
) -> tuple[dict[str, Any], Callable[[], None] | None] | None:
    if lane is None:
        return None
    shares = lane.session is not None and lane.session.same_user
    try:
        return pack(key, value, lane.max_memory / 2 if shares else 0)
    except Error:  # It is an iterator, or has a fault that the other way names better.
        return None


def _copy_and_call(copy: Callable[[], None], call: Call) -> Any:
    try:
        copy()
        return call.complete()
    finally:
        call.close()


def feed(call: Call, items: Iterable[Any]) -> Any:
    """The whole of a two-way call that takes items and has one result."""
    try:
        call.start()
        for item in items:
            if not call.send(call.encode_item(item)):
                break
            del item
        else:
            call.send(call.encode_item(END))
        return call.complete()
    finally:
        call.close()
