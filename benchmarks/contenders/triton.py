"""Triton's Python backend, with the tensors in gRPC messages or in system shared memory."""

import os
import pickle
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException
from tritonclient.utils import shared_memory as shm

from ..values import split
from ..workloads import Workload
from . import TRITON_VENV, Call

_MODEL = "exchange"
_CONFIG = """
backend: "python"
input { name: "request" data_type: TYPE_UINT8 dims: -1 }
output { name: "reply" data_type: TYPE_UINT8 dims: -1 }
instance_group { kind: KIND_CPU }
"""


@contextmanager
def serve(workload: Workload, shared_memory: bool) -> Iterator[str]:
    if TRITON_VENV not in os.environ:
        raise RuntimeError("needs --triton-venv")
    home, environment = _install(Path(os.environ[TRITON_VENV]))
    folder = Path(tempfile.mkdtemp())
    model = folder / "models" / _MODEL
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(_CONFIG)
    (model / "workload").write_bytes(pickle.dumps(workload))
    shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1" / "model.py")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        home / "bin" / "tritonserver",
        *("--model-repository", model.parent, "--backend-directory", home / "backends"),
        *("--grpc-address", "127.0.0.1", "--grpc-port", str(port)),
        *("--allow-http", "false", "--allow-metrics", "false"),
    ]
    log = folder / "log"
    with log.open("w") as output:
        server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        while not _is_ready(port):
            if server.poll() is not None:
                raise RuntimeError(f"tritonserver ended: {log.read_text()[-300:]}")
            time.sleep(0.05)
        yield f"127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


@contextmanager
def connect(address: str, workload: Workload, shared_memory: bool) -> Iterator[Call]:
    with triton.InferenceServerClient(address) as client, ExitStack() as stack:
        client.is_model_ready(_MODEL)
        request = triton.InferInput("request", [0], "UINT8")
        reply = triton.InferRequestedOutput("reply")

        def register(name: str, nbytes: int) -> Any:
            key = f"/benchmark-{uuid.uuid4().hex}"
            region = shm.create_shared_memory_region(name, key, nbytes)
            stack.callback(shm.destroy_shared_memory_region, region)
            client.register_system_shared_memory(name, key, nbytes)
            return region

        def call_inline(value: Any) -> Any:
            parts = split(value)
            data = parts[0] if len(parts) == 1 else np.concatenate(parts)
            request.set_shape([data.nbytes])
            request.set_data_from_numpy(data)
            result = client.infer(_MODEL, [request], outputs=[reply])
            return workload.reply.unpack(result.as_numpy("reply"))

        def call_shared(value: Any) -> Any:
            parts = split(value)
            nbytes = sum(map(len, parts))
            shm.set_shared_memory_region(request_region, parts)
            request.set_shape([nbytes])
            request.set_shared_memory("request", nbytes)
            shape = client.infer(_MODEL, [request], outputs=[reply]).get_output("reply").shape
            # A view, good only until the next call: a copy would cost Triton more.
            return workload.reply.unpack(shm.get_contents_as_numpy(reply_region, np.uint8, shape))

        if shared_memory:
            request_region = register("request", workload.request.nbytes)
            reply_region = register("reply", workload.reply.nbytes)
            reply.set_shared_memory("reply", workload.reply.nbytes)
        yield call_shared if shared_memory else call_inline


def _install(venv: Path) -> tuple[Path, dict[str, str]]:
    """Make the server in the nvidia-pytriton wheel runnable. Gives its folder and environment."""
    query = "import sysconfig as s; print(s.get_python_version(), s.get_config_var('LIBDIR'))"
    answer = subprocess.check_output([venv / "bin" / "python", "-c", query], text=True)
    version, libraries = answer.strip().split(maxsplit=1)
    home = venv / f"lib/python{version}/site-packages/pytriton/tritonserver"
    stub = home / "backends" / "python" / "triton_python_backend_stub"
    if not stub.exists():
        shutil.copy(home / "python_backend_stubs" / version / stub.name, stub)
    for program in (stub, home / "bin" / "tritonserver"):
        if not os.access(program, os.X_OK):
            program.chmod(0o755)
    # The backend takes its packages from the first Python on PATH. With NumPy 2 there, every
    # output is silently empty.
    environment = dict(os.environ)
    for name, first in {"PATH": str(venv / "bin"), "LD_LIBRARY_PATH": libraries}.items():
        environment[name] = os.pathsep.join(filter(None, [first, environment.get(name)]))
    return home, environment


def _is_ready(port: int) -> bool:
    with suppress(OSError, InferenceServerException):
        # A refused gRPC channel would back off for a second.
        socket.create_connection(("127.0.0.1", port)).close()
        with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
            return client.is_model_ready(_MODEL)
    return False
