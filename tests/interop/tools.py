"""The programs that `make tools` installs."""

import os
import subprocess

import pytest

from ..harness import ROOT


def tool(pattern):
    """The path that matches, under the root of the checkout."""
    if found := next(ROOT.glob(pattern), None):
        return found
    required = os.environ.get("TENSORWIRE_TEST_TOOLS") == "required"
    return (pytest.fail if required else pytest.skip)(f"needs {pattern}: run `make tools`")


def run(*command, **options):
    """Runs a program that must succeed. Returns what it printed."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
