"""`tensorwire call`: one call or stream, from files and to a file."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import tensorwire as tw

from .exits import Failure
from .options import Address, Connection, Output, Select, Timeout, argument, connects, option
from .terminal import progress


@connects
def call(
    connection: Connection,
    address: Address,
    method: Annotated[str, argument("METHOD", "`tensorwire describe` lists them.")],
    inputs: Annotated[
        list[str] | None,
        argument("NAME=VALUE", "A tensor file, JSON or text: x=images.npy k=5 prompt=hello."),
    ] = None,
    output: Output = None,
    select: Select = None,
    send: Annotated[
        list[str] | None, option("VALUE", "An item for a two-way method. May be repeated.")
    ] = None,
    timeout: Timeout = None,
) -> None:
    """Call a method, and show or save its result.

    A .npz or .safetensors file with no NAME= gives an input for each of its tensors.
    """
    from .inputs import parse_inputs, parse_value
    from .preview import show
    from .writing import TensorFile

    values, items = parse_inputs(inputs or []), [parse_value(item) for item in send or []]
    options: Any = {"timeout": timeout, "outputs": select}
    file = None if output is None else TensorFile(output)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(connection.open(address))
        kind = client.describe(timeout)["methods"].get(method, {}).get("kind")
        if items and kind in ("call", "stream"):
            raise Failure(f"{method} is not a two-way method, so it takes no --send")
        if kind == "duplex":
            results = stack.enter_context(_fed(client.duplex(method, values, **options), items))
        elif kind == "stream":
            results = stack.enter_context(client.stream(method, values, **options))
        else:
            with progress("calling"):
                result = client.call(method, values, **options)
            return file.save(result) if file else show(result)
        if file:
            with progress("receiving"):
                received = list(results)
            return file.save(received)
        for index, item in enumerate(results):
            show(item, str(index))


@contextlib.contextmanager
def _fed(stream: "tw.Duplex", items: list[Any]) -> Iterator["tw.Results"]:
    """Sends from a thread, since the handler may wait for its results to be read."""

    def feed() -> None:
        try:
            for item in items:
                stream.send(item)
            stream.done_sending()
        except tw.Error as error:
            if not error.may_have_run:  # The item was refused here. The handler still waits.
                refused.append(error)
                stream.close()

    refused: list[tw.Error] = []
    with ThreadPoolExecutor(1) as sender, stream:
        sender.submit(feed)
        try:
            yield stream
        finally:
            if refused:
                raise refused[0]
