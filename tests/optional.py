"""Packages that not every Python has a build of. A test skips where it first touches a missing one.

So touch them inside a test, and not in its parameters.
"""

import pytest


class _Package:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest looks into everything that a test module holds.
            raise AttributeError(attribute)
        return getattr(require(self._name), attribute)


def require(name):
    """For a test that has another process, or the product, import the package."""
    return pytest.importorskip(name, reason=f"{name.partition('.')[0]} is not installed")


jax, jnp, torch = map(_Package, ("jax", "jax.numpy", "torch"))
