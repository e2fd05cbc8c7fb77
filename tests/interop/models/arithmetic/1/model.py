import json
import time

import numpy as np
import triton_python_backend_utils as backend


class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        parameters = json.loads(request.parameters())
        if "fail" in parameters:
            raise ValueError(parameters["fail"])
        time.sleep(parameters.get("sleep", 0))
        x = backend.get_input_tensor_by_name(request, "x").as_numpy()
        words = backend.get_input_tensor_by_name(request, "words")
        seen = [request.request_id(), request.parameters()]
        seen += [] if words is None else words.as_numpy().tolist()
        outputs = [backend.Tensor("twice", 2 * x), backend.Tensor("seen", np.array(seen, object))]
        return [backend.InferenceResponse(outputs)]
