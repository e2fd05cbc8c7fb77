"""Tensors that are in memory which a peer can be given as it stands."""

from typing import TYPE_CHECKING, Any

from .view import View

if TYPE_CHECKING:
    from .gpu.shared import SharedGpu
    from .links.session import Session
    from .memory.lent import Lent
    from .memory.vault import Tenancy


class Resident:
    """It stands in a value for its `view`, which is copied wherever sharing is not possible."""

    def __init__(self, view: View) -> None:
        self.view = view

    def share(self, session: "Session", shares: dict[Any, int]) -> int:
        """The id that the peer finds it under, or 0. `shares` lasts for one message."""
        return 0


class InLoan(Resident):
    def __init__(self, view: View, lent: "Lent", block: int) -> None:
        super().__init__(view)
        self.lent, self._block = lent, block

    def share(self, session: "Session", shares: dict[Any, int]) -> int:
        return self._block if self.lent is session.lent and self.lent.hand_over(self._block) else 0


class InVault(Resident):
    """Tensors with the same bytes differ in `copy`, so that each gets a mapping of its own."""

    def __init__(self, view: View, tenancy: "Tenancy", offset: int, copy: int = 0) -> None:
        super().__init__(view)
        self.tenancy, self.offset, self.copy = tenancy, offset, copy

    def share(self, session: "Session", shares: dict[Any, int]) -> int:
        key = self.tenancy, self.copy
        if key not in shares:
            shares[key] = session.shares.share(self.tenancy)
        return shares[key] and shares[key] | self.offset


class InGpu(Resident):
    def __init__(self, view: View, shared: "SharedGpu", offset: int = 0) -> None:
        super().__init__(view)
        self._shared, self._offset = shared, offset

    def share(self, session: "Session", shares: dict[Any, int]) -> int:
        slab = session.ipc.exports.lend(self._shared, shares)
        return slab and slab | self._offset


def lent_by(home: Resident | None, session: "Session") -> bool:
    return isinstance(home, InLoan) and home.lent is session.lent
