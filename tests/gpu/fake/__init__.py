"""A fake CUDA below the real CuPy. Passing over it is not a run on a GPU.

It has two GPUs, and follows CUDA_VISIBLE_DEVICES. It is as strict as CUDA's manual allows:

- A device pointer faults if the host touches it.
- Nothing on a stream runs until something waits for it, so a missing wait gives wrong bytes.
- A context exists once a thread selects its GPU, or makes a call that needs one.
- A handle opens only in another process of the same PID namespace.
- A graph capture is invalidated by the calls that the manual forbids during one.
- What CUDA leaves undefined, and any call in a forked child, fails and is written to the file
  $FAKE_CUDA_VIOLATIONS.

$FAKE_CUDA_CAPACITY is a process's GPU memory in bytes. With $FAKE_CUDA_PEER_ACCESS=0, the GPUs
cannot reach each other's memory.
"""

import collections
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import itertools
import mmap
import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).with_name("cuda.c")
_BUILD = Path(__file__).parents[3] / "build" / "fake-cuda"


def why_not():
    """Why the GPU tests cannot run here. Empty if they can."""
    if importlib.util.find_spec("cupy") is None:
        return "it needs CuPy"
    needs_compiler = os.environ.get("TENSORWIRE_TEST_GPU") != "real" and not shutil.which("cc")
    return "it needs a C compiler, for the fake CUDA" if needs_compiler else ""


@functools.cache
def _library():
    """It has the driver's name, so whoever loads the driver from now on gets it instead."""
    built = _BUILD / f"{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]}.so"
    if not built.exists():
        _BUILD.mkdir(parents=True, exist_ok=True)
        draft = built.with_suffix(f".{os.getpid()}")
        flags = "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic"
        subprocess.run(["cc", *flags, "-o", draft, _SOURCE], check=True)
        draft.replace(built)
    library = ctypes.CDLL(str(built))
    library.fake_counter.restype, library.fake_used.restype = ctypes.c_char_p, ctypes.c_long
    return library


def _address(name):
    function = getattr(_library(), name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def install():
    """Call this before CuPy is imported."""
    _library()
    cupy = next(d for d in importlib.metadata.distributions() if d.name.startswith("cupy"))
    if any(requirement.startswith("cuda-bindings") for requirement in cupy.requires):
        _redirect_bindings()
    else:
        _redirect_linked_runtime()


def _redirect_bindings():
    """From 14.3, CuPy takes its CUDA functions from the capsules of cuda-bindings at import."""
    from cuda.bindings import cydriver, cyruntime

    set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
        ("PyCapsule_SetPointer", ctypes.pythonapi)
    )
    for name, capsule in (cyruntime.__pyx_capi__ | cydriver.__pyx_capi__).items():
        if address := _address(name):
            set_pointer(capsule, address)


def _redirect_linked_runtime():
    """An older CuPy has the runtime linked in. Each function there gets a jump to ours."""
    from cupy_backends.cuda.api import runtime

    assert platform.machine() == "x86_64", "the jump is written in x86-64 code"
    listing = subprocess.check_output(["nm", "--defined-only", runtime.__file__], text=True)
    offsets = {line.split()[2]: int(line.split()[0], 16) for line in listing.splitlines()}
    anchor = ctypes.cast(ctypes.CDLL(runtime.__file__).PyInit_runtime, ctypes.c_void_p).value
    base = anchor - offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        if name.startswith("cuda") and (address := _address(name)):
            page = ctypes.c_void_p((base + offset) & -mmap.PAGESIZE)
            everything = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
            assert ctypes.CDLL(None).mprotect(page, 2 * mmap.PAGESIZE, everything) == 0
            jump = b"\xff\x25" + struct.pack("<iQ", 0, address)  # jmp [rip], then the address.
            ctypes.memmove(base + offset, jump, len(jump))


def counters():
    """How often this process has called each function, and the bytes that it has copied."""
    found, count = collections.Counter(), ctypes.c_long()
    for index in itertools.count():
        if (name := _library().fake_counter(index, ctypes.byref(count))) is None:
            return found
        found[name.decode()] = count.value


def used():
    """The bytes that this process has from cudaMalloc."""
    return _library().fake_used()


def descriptors():
    """How many files this process has open for the fake's memory."""
    return _library().fake_descriptors()


def fail(function, status, times=1):
    """Make the next calls of a function return an error."""
    _library().fake_fail(function.encode(), status, times)
