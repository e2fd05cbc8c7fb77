import numpy as np
import triton_python_backend_utils as backend

FINAL = backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        [start] = backend.get_input_tensor_by_name(request, "start").as_numpy()
        sender = request.get_response_sender()
        for n in range(abs(start), 0, -1):
            sender.send(backend.InferenceResponse([backend.Tensor("n", np.array([n], np.int32))]))
        if start < 0:
            sender.send(backend.InferenceResponse(error=backend.TritonError("negative")), FINAL)
        else:
            sender.send(flags=FINAL)
