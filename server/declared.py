"""The dtypes and shapes that a method declares for its inputs or outputs."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..transport import dtypes, frameworks, places
from ..transport.dtypes import DType
from ..transport.errors import Error, InvalidArgumentError
from ..transport.limits import MAX_RANK
from ..transport.loan import Loan
from ..transport.tensor import Tensor, view_of

FREE = -1

# By name, a dtype and a shape. -1 or None leaves a dimension free.
Declarations = Mapping[str, tuple[Any, Sequence[int | None]]]


class Spec(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, declaration: Any) -> "Spec":
        try:
            spelling, sizes = declaration
            shape = tuple(FREE if size is None else operator.index(size) for size in sizes)
        except (TypeError, ValueError):
            raise InvalidArgumentError(
                f'{declaration!r} is not a dtype and a shape, such as ("float32", [-1, 3])'
            ) from None
        if len(shape) > MAX_RANK or min(shape, default=0) < FREE:
            raise InvalidArgumentError(f"{list(shape)} is not a shape")
        for dtype, kind in ((dtypes.BYTES, bytes), (dtypes.TEXT, str)):
            if spelling is kind or str(spelling) == dtype.name:
                return cls(dtype, shape)
        return cls(dtypes.parse(spelling), shape)

    def misfit(self, value: Any) -> str:
        """What `value` is instead. Empty if it fits."""
        if type(value) is np.ndarray and (dtype := dtypes.BY_NUMPY.get(value.dtype)):
            return _misfit(self, dtype, value.shape)
        if isinstance(value, Loan):
            view = value.peek().view
        elif isinstance(value, Tensor) or frameworks.viewer(value) is not None:
            view = view_of(value)
        else:
            return f"a {type(value).__name__}"
        # An empty array of objects does not say whether it is of bytes or of text.
        blank = not (view.array.size or view.dtype.itemsize or self.dtype.itemsize)
        return _misfit(self, self.dtype if blank else view.dtype, view.array.shape)

    def describe(self) -> dict[str, Any]:
        return {"dtype": self.dtype.name, "shape": list(self.shape)}

    def __str__(self) -> str:
        return f"{self.dtype.name} {list(self.shape)}"


@functools.lru_cache(256)
def _misfit(spec: Spec, dtype: DType, shape: tuple[int, ...]) -> str:
    fits = len(shape) == len(spec.shape) and all(
        wanted in (FREE, size) for wanted, size in zip(spec.shape, shape, strict=True)
    )
    return "" if fits and dtype is spec.dtype else str(Spec(dtype, shape))


def parse(declarations: Declarations | None, root: str) -> dict[str, Spec]:
    if declarations is None:
        return {}
    if not isinstance(declarations, Mapping) or not all(type(n) is str for n in declarations):
        raise InvalidArgumentError(f"{root} must map each name to a dtype and a shape")
    specs = {}
    for name, declaration in declarations.items():
        try:
            specs[name] = Spec.parse(declaration)
        except Error as error:
            places.add(error, name)
            places.name(error, root)
            raise
    return specs


def check(specs: Mapping[str, Spec], values: Mapping[Any, Any], root: str) -> None:
    """Those of `values` that are declared must fit."""
    for name, spec in specs.items():
        if name in values and (found := spec.misfit(values[name])):
            raise InvalidArgumentError(
                f"{root}[{places.quote(name)}]: it is {found}, but the method declares {spec}"
            )


def check_result(specs: Mapping[str, Spec], result: Any, wanted: Iterable[Any] | None) -> None:
    """Every declared output that is wanted must be there. A sole one may be returned bare."""
    if type(result) is not dict and not isinstance(result, Mapping):
        if len(specs) > 1:
            raise InvalidArgumentError(
                f"result: it is a {type(result).__name__}, but the method declares a mapping"
            )
        result = dict.fromkeys(specs, result)
    for name in specs if wanted is None else wanted:
        if name in specs and name not in result:
            raise InvalidArgumentError(f"result: the declared {places.quote(name)} is missing")
    check(specs, result, "result")
