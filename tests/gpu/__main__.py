"""Run the GPU tests and the GPU benchmark on hardware, and report on both within 9 minutes.

It uses the active environment and changes nothing in it. It needs no network: the package comes
from this checkout, and any wheels of `make gpu-wheels` take the place of what is installed.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

_ROOT = Path(__file__).resolve().parents[2]
_WHEELS, _SITE = _ROOT / "build" / "gpu-wheels", _ROOT / "build" / "gpu-site"
_TEST_SECONDS, _ALL_SECONDS = 330, 540
_SHOWN = 400  # Characters of each failure, in the summary.
# It reads the whole GPU's memory, so nothing may run beside it.
_ALONE = "gpu_memory_levels_off"

_VERSIONS = """
import importlib.metadata as metadata, platform
print("Python", platform.python_version(), "on", platform.platform())
wanted = ("cupy", "torch", "jax", "numpy", "grpcio", "protobuf", "pytest", "hypothesis")
names = sorted({d.name for d in metadata.distributions() if d.name.lower().startswith(wanted)})
print(", ".join(f"{name} {metadata.version(name)}" for name in names))
"""
_FIRST_CALL = """
import numpy, pytest_timeout, tensorwire as tw
from tests.gpu import rig
from tests.harness import echo, served
with served("shm", "gpu") as (_, client):
    print(client.explain())
    print("An echo gave", rig.download(echo(client, rig.upload(numpy.arange(3)))))
"""


class Step:
    """A Python process and all that it starts. Its output goes to a file."""

    def __init__(self, name, *arguments):
        self.name, self._log = name, _SITE / f"{name}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=_ROOT,
                process_group=0,
            )

    def finish(self, end):
        """Whether it succeeded by that time. Afterwards `output` has what it printed."""
        self.fate = "ran out of time"
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.fate = f"ended with status {self._process.wait(max(0, end - time.monotonic()))}"
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGINT)  # So that it reports what it has found.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.output = self._log.read_text(errors="replace").strip()
        return self.fate == "ended with status 0"


class Report:
    """Prints a summary, and keeps every step's whole output in a file."""

    def __init__(self, path):
        self._path = path
        path.write_text("")

    def keep(self, text):
        with self._path.open("a") as file:
            print(text, file=file)

    def say(self, text):
        print(text, flush=True)
        self.keep(text)


def lay_out_site():
    shutil.rmtree(_SITE, ignore_errors=True)
    (package := _SITE / "tensorwire").mkdir(parents=True)
    folders = [_ROOT / name for name in ("cli", "client", "protos", "server", "transport")]
    for path in (*(_ROOT / "api").glob("*.py"), *folders):
        (package / path.name).symlink_to(path)
    for wheel in _WHEELS.glob("*.whl"):
        shutil.unpack_archive(wheel, _SITE, "zip")
    paths = str(_SITE), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def show(report, step, end, lines=40):
    passed = step.finish(end)
    report.keep(step.output if len(step.output.splitlines()) > lines else "")
    report.say("\n".join(step.output.splitlines()[-lines:]))
    if not passed:
        report.say(f"FAILED: {step.name} {step.fate}")
    return passed


def start_tests(name, *selection):
    options = "-v", "--tb=short", "--timeout=90", "-p", "no:cacheprovider"
    results = f"--junitxml={_SITE / name}.xml", f"--basetemp={_SITE / name}.tmp"
    return Step(name, "-m", "pytest", *options, *results, *selection)


def summarize(report, step, end):
    """One line for the file, and one for each different failure."""
    step.finish(end)
    report.keep(f"\n--- {step.name}\n{step.output}\n")
    if not (results := _SITE / f"{step.name}.xml").exists():
        report.say(f"{step.name}: CRASHED, and {step.fate}\n{step.output[-3 * _SHOWN :]}")
        return False
    cases = list(ElementTree.parse(results).iter("testcase"))
    failures = {}
    for case in cases:
        for fault in (*case.iter("failure"), *case.iter("error")):
            message = " ".join(fault.get("message", "").split())[-_SHOWN:]
            failures.setdefault(message, []).append(case.get("name"))
    failed = len({name for names in failures.values() for name in names})
    skipped = sum(case.find("skipped") is not None for case in cases)
    in_time = step.fate != "ran out of time"
    counts = f"{len(cases) - failed - skipped} passed, {failed} failed, {skipped} skipped"
    report.say(f"{step.name}: {counts}" + ("" if in_time else ", and RAN OUT OF TIME"))
    for message, (first, *others) in list(failures.items())[:3]:
        report.say(f"  {first}{f' and {len(others)} more' if others else ''}: {message}")
    return in_time and not failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    add = parser.add_argument
    add("--log", type=Path, default=_ROOT / "build" / "gpu.log", help="for all of the output")
    add("--fake", action="store_true", help="rehearse over the fake CUDA, with no GPU")
    arguments, start = parser.parse_args(), time.monotonic()
    os.environ["TENSORWIRE_TEST_GPU"] = "fake" if arguments.fake else "real"
    lay_out_site()
    report = Report(arguments.log)

    report.say("== Environment" + " (the fake CUDA: this is no run on a GPU)" * arguments.fake)
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"
        report.say(subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout)
    show(report, Step("versions", "-c", _VERSIONS), start + 20)
    first_call = Step("the first call", "-c", _FIRST_CALL)
    passed = [show(report, first_call, start + 60)]
    if "ModuleNotFoundError" in first_call.output or "VersionError" in first_call.output:
        sys.exit("A package is missing or too old: docs/gpu.md says how to bring it along.")

    report.say("\n== Tests")
    files = sorted(Path(__file__).parent.glob("test_*.py"))
    steps = [start_tests(file.stem, file, "-k", f"not {_ALONE}") for file in files]
    passed += [summarize(report, step, start + _TEST_SECONDS) for step in steps]
    alone = start_tests("alone", Path(__file__).parent, "-k", _ALONE)
    passed.append(summarize(report, alone, start + _TEST_SECONDS + 40))

    report.say("\n== Benchmark")
    benchmark = Step("the benchmark", "-m", "benchmarks", "--suites", "gpu")
    passed.append(show(report, benchmark, start + _ALL_SECONDS, lines=60))
    if "skipped:" in benchmark.output and not arguments.fake:
        passed.append(False)
    verdict = "Nothing failed" if all(passed) else "Something FAILED, or did not run"
    report.say(f"\n{verdict}, in {time.monotonic() - start:.0f} s. All output: {arguments.log}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
