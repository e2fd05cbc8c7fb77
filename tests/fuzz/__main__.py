"""Fuzz our decoders with atheris, one target at a time. Fails if there is a finding."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from . import TARGETS


def fuzz(name, folder, seconds):
    """Whether the target ran to its end and found nothing."""
    folder.mkdir()
    with (folder / "log").open("w") as log, tempfile.TemporaryDirectory() as scratch:
        code = subprocess.call(
            [sys.executable, "-m", f"{__package__}.guided", name, folder, str(seconds)],
            stdout=log,
            stderr=log,
            env=os.environ | {"TMPDIR": scratch},  # atheris leaves without cleaning up.
        )
    done = re.search(r"#(\d+)\tDONE +cov: (\d+)", (folder / "log").read_text(errors="replace"))
    findings = sorted(folder.glob("finding-*"))
    outcome = f"{int(done[1]):,} inputs, {int(done[2]):,} edges" if done else "it did not finish"
    print(f"{name}: {outcome}, {len(findings)} findings", *findings, sep="\n  ", flush=True)
    return bool(done) and not code and not findings


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)!r}: choose from {', '.join(TARGETS)}")
    folder = Path(tempfile.mkdtemp(prefix="tensorwire-fuzz-"))
    print(f"logs, inputs and findings go to {folder}", flush=True)
    names = dict.fromkeys(arguments.targets or TARGETS)
    passed = [fuzz(name, folder / name, arguments.seconds) for name in names]
    sys.exit(not all(passed))


main()
