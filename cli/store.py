"""`tensorwire put`, `get`, `ls` and `rm`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from .exits import Failure
from .options import (
    LOCAL,
    Address,
    AddressOrLocal,
    AsJson,
    Connection,
    Output,
    Select,
    Timeout,
    argument,
    connects,
    option,
)
from .terminal import Advance, counted, progress, say, say_json, size, table

Key = Annotated[str, argument("KEY", "Its name in the store.")]
Version = Annotated[int | None, option("N", "This version, and not the latest.")]


@connects
def put(
    connection: Connection,
    address: Address,
    key: Key,
    file: Annotated[
        Path, argument("FILE", "A .npy, .npz or .safetensors file, or a checkpoint's folder.")
    ],
    version: Annotated[
        int | None, option("N", "Its version, above the key's newest. By default the store picks.")
    ] = None,
    timeout: Timeout = None,
) -> None:
    """Store a file's tensors as the next version of a key."""
    from .reading import read

    source, names = read(file), []

    def tensors(advance: Advance) -> Iterator[tuple[str, Any]]:
        for name, array in source.tensors:
            yield name, array
            names.append(name)
            advance(array.nbytes)
        if not names:
            raise Failure(f"{file} holds no tensors")

    with connection.open(address) as client, progress("sending", source.nbytes) as advance:
        version = client.put(key, tensors(advance), timeout=timeout, version=version)
    say(f"put {key}, version {version}: {counted(len(names), 'tensor')}, {size(source.nbytes)}")


@connects
def get(
    connection: Connection,
    address: Address,
    key: Key,
    output: Output = None,
    version: Version = None,
    select: Select = None,
    timeout: Timeout = None,
) -> None:
    """Show a key's tensors, or save them to a file."""
    from .preview import show
    from .writing import TensorFile

    deliver = show if output is None else TensorFile(output).save
    with connection.open(address) as client:
        with progress("receiving"):
            value = client.get(key, version=version, select=select, timeout=timeout)
        deliver(value)


@connects
def ls(
    connection: Connection,
    address: AddressOrLocal = LOCAL,
    key: Annotated[str | None, argument("KEY", "List the tensors of this key.")] = None,
    version: Version = None,
    as_json: AsJson = False,
) -> None:
    """List the keys of a store, or the tensors of a key."""
    from .preview import shape_text

    if key is None and version is not None:
        raise Failure("--version needs a KEY")
    with connection.open(address) as client:
        found: Any = client.keys() if key is None else client.inspect(key, version=version)
    if as_json:
        say_json(found)
    elif key is None:
        rows = (
            (name, str(entry["version"]), size(entry["nbytes"]), _joined(entry["versions"]))
            for name, entry in found.items()
        )
        table(rows, ("key", ">version", ">size", "kept"))
    else:
        tensors = found["tensors"]
        count = counted(len(tensors), "tensor")
        say(f"{key}, version {found['version']}: {count}, {size(found['nbytes'])}")
        table((str(name), t["dtype"], shape_text(t["shape"])) for name, t in tensors.items())


def _joined(versions: Iterable[int]) -> str:
    return " ".join(map(str, versions))


@connects
def rm(
    connection: Connection,
    address: Address,
    keys: Annotated[list[str], argument("KEY", "Their names in the store.")],
) -> None:
    """Remove keys from a store, with all their versions."""
    with connection.open(address) as client:
        for key in keys:
            client.delete(key)
            say(f"removed {key}")
