"""Finding the server that a process is to run as one of several."""

import functools
import importlib
from collections.abc import Callable

from ..transport.errors import InvalidArgumentError, NotFoundError
from .server import Server
from .settings import ServerOptions

App = str | Callable[[], Server]


def load(app: App) -> Server:
    """`app` is "module:attribute", which names a server or a function that makes one."""
    found: object = app
    if isinstance(app, str):
        module, _, attribute = app.partition(":")
        if not (all(module.split(".")) and all(map(str.isidentifier, attribute.split(".")))):
            raise InvalidArgumentError(f"{app!r} does not name a server: write 'module:attribute'")
        try:
            found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # It is there, and one of its own imports is not.
            raise NotFoundError(f"there is no module {module!r}") from None
        try:
            found = functools.reduce(getattr, attribute.split("."), found)
        except AttributeError:
            servers = [name for name, item in vars(found).items() if isinstance(item, Server)]
            raise NotFoundError(
                f"the module {module} has no {attribute!r} (it has: {', '.join(servers) or 'none'})"
            ) from None
    server = found() if callable(found) else found
    if not isinstance(server, Server):
        raise InvalidArgumentError(
            f"{app!r} must be a tensorwire.Server or a function that returns one, "
            f"but it gives a {type(server).__name__}"
        )
    return server


def load_one_of(count: int, app: App, address: str | None, options: ServerOptions) -> Server:
    server = load(app)
    server.configure(address, **options)
    if count > 1 and server._settings.store is not None:
        raise InvalidArgumentError(
            f"a store belongs to one server, so {count} processes cannot share one: "
            "run the store as a server of its own"
        )
    return server


def check_count(name: str, count: int) -> None:
    if type(count) is not int or not 1 <= count <= 1024:
        raise InvalidArgumentError(f"{name} must be a whole number from 1 to 1,024, not {count!r}")
