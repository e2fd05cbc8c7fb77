"""`tensorwire describe`, `stats` and `health`: what a server says about itself."""

from collections.abc import Mapping
from typing import Annotated, Any

from .options import LOCAL, AddressOrLocal, AsJson, Connection, connects, time_option
from .terminal import say, say_json, size, table

_TIMEOUT = 10.0
_LIMITS_IN_BYTES = ("max_memory", "max_header")


@connects
def describe(
    connection: Connection, address: AddressOrLocal = LOCAL, as_json: AsJson = False
) -> None:
    """Show a server's methods, limits and versions."""
    from .preview import show

    with connection.open(address) as client:
        description = client.describe(_TIMEOUT)
    if as_json:
        return say_json(description)
    table(overview(description))
    for name, method in description["methods"].items():
        say()
        say((f"{name}({', '.join(_parameters(method))})", "bold"))
        traits = ("kind", "framework", "device", "concurrency", "max_queue", "outputs")
        say("  " + _pairs({key: method[key] for key in traits if method.get(key) is not None}))
        for line in (method.get("doc") or "").splitlines():
            say(f"  {line}".rstrip())
    if description["info"]:
        say()
        show(description["info"], "info")


def overview(description: Mapping[str, Any]) -> list[tuple[str, str]]:
    limits = {
        name: size(limit) if name in _LIMITS_IN_BYTES else limit
        for name, limit in description["limits"].items()
    }
    return [
        ("versions", _pairs(description["versions"])),
        ("methods", ", ".join(description["methods"]) or "none"),
        ("limits", _pairs(limits) or "not reported"),
    ]


def _pairs(facts: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def _parameters(method: Mapping[str, Any]) -> list[str]:
    names = [
        name
        + (f": {about['dtype']} {list(about.get('shape', ()))}" if "dtype" in about else "")
        + ("" if about.get("required", True) else "=...")
        for name, about in method["inputs"].items()
    ]
    return names + ["**inputs"] * bool(method.get("any_inputs"))


@connects
def stats(connection: Connection, address: AddressOrLocal = LOCAL, as_json: AsJson = False) -> None:
    """Show the memory that a server holds, and for which peer."""
    with connection.open(address) as client:
        found = client.stats(_TIMEOUT)
    if as_json:
        return say_json(found)
    say(f"calls in flight: {found['calls']}")
    say(f"received and still held: {size(found['held'])}")
    say()
    rows = []
    for owner in ({"peer": "whole server", "pools": found["pools"]}, *found["peers"]):
        pools = {kind: pool for kind, pool in owner["pools"].items() if any(pool.values())}
        for kind, pool in (pools or {"-": {"in_use": 0, "idle": 0}}).items():
            rows.append((owner["peer"], kind, size(pool["in_use"]), size(pool["idle"])))
    table(rows, ("peer", "pool", ">in use", ">idle"))


@connects
def health(
    connection: Connection,
    address: AddressOrLocal = LOCAL,
    timeout: Annotated[float, time_option("Wait this long for an answer. The default is 2s.")] = 2,
) -> None:
    """Exit with 0 if a server is ready. It needs no token."""
    from ..client.patience import patiently
    from ..client.probe_health import check_health
    from ..client.settings import Settings

    options = connection.options()
    settings = Settings.of(address, {"tls": options["tls"]})
    patiently(lambda: check_health(settings, timeout), options["wait"])
    say("ready")
