"""The model that Triton's Python backend loads. It runs in Triton's venv."""

import pickle
from pathlib import Path
from typing import Any

import triton_python_backend_utils as backend

from benchmarks.workloads import Handler


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        workload = pickle.loads(Path(arguments["model_repository"], "workload").read_bytes())
        self._request = workload.request
        self._handler = Handler(workload)

    def execute(self, requests: list[Any]) -> list[Any]:
        [request] = requests
        data = backend.get_input_tensor_by_name(request, "request").as_numpy()
        reply = self._handler(self._request.unpack(data)).ravel()
        return [backend.InferenceResponse([backend.Tensor("reply", reply)])]
