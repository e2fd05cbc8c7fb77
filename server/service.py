"""What all the fronts of one server share: its methods, its budget and its calls in flight."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..transport import builtin, limits, places, usage
from ..transport.errors import InvalidArgumentError, NotFoundError, UnavailableError
from ..transport.form import Form
from ..transport.links.handshake import Issuer
from ..transport.links.session import Session
from ..transport.memory.budget import Budget
from ..transport.version import versions
from .gate import Gate
from .loop import Loop
from .method import Method

if TYPE_CHECKING:
    from .metrics import Metrics


def going_away() -> UnavailableError:
    return UnavailableError("the server is stopping")


class Service:
    def __init__(self) -> None:
        self.budget = Budget(0)
        self.issuer = Issuer()
        self.draining = False
        self.calls: set[object] = set()
        self.loop = Loop()
        self.metrics: Metrics | None = None
        self.sessions: dict[bytes, tuple[str, Session]] = {}  # Of the shm lane, with their peers.
        self.has_store = False
        self.info: Mapping[str, Any] = {}
        self._methods: dict[str, Method] = {}
        self.add_builtin(builtin.DESCRIBE, self._describe)
        self.add_builtin(builtin.STATS, self._stats)
        self.add_builtin(builtin.ECHO, lambda payload: payload)

    def add(self, method: Method) -> None:
        method.form.where = f"the method {method.name}"
        if self._methods.setdefault(method.name, method) is not method:
            raise InvalidArgumentError(f"there is a method {places.quote(method.name)} already")

    def add_builtin(self, name: str, function: Any, form: Form | None = None) -> None:
        self.add(Method(name, function, form or Form(), Gate(sys.maxsize, 0)))

    def find(self, name: str) -> Method:
        if self.draining:
            raise going_away()
        method = self._methods.get(name)
        if method is None:
            names = ", ".join(self.own_methods()) or "none"
            raise NotFoundError(f"there is no method {places.quote(name)} (there are: {names})")
        return method

    def own_methods(self) -> dict[str, Method]:
        methods = list(self._methods.items())
        return {name: method for name, method in methods if not name.startswith(builtin.PREFIX)}

    def has_use_for_gpu(self) -> bool:
        """False if every tensor that a client sends will be moved to the host."""
        forms = [method.form for method in self.own_methods().values()]
        return self.has_store or not forms or not all(form.on_host for form in forms)

    def _stats(self) -> dict[str, Any]:
        sessions = list(self.sessions.values())
        return {
            "calls": len(self.calls) - 1,
            "held": self.budget.held(),
            "pools": usage.summarize(),
            "peers": [{"peer": peer, "pools": session.usage()} for peer, session in sessions],
        }

    def _describe(self) -> dict[str, Any]:
        return {
            "methods": {name: method.describe() for name, method in self.own_methods().items()},
            "limits": {
                "max_memory": self.budget.limit,
                "max_header": limits.MAX_HEADER,
                "max_depth": limits.MAX_DEPTH,
                "max_rank": limits.MAX_RANK,
                "max_tensors": limits.MAX_TENSORS,
                "max_values": limits.MAX_VALUES,
            },
            "versions": versions(),
            "info": self.info,
        }
