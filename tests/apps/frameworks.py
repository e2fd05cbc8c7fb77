import importlib.util

import tensorwire as tw


def register(server):
    def kind_and_value(value):
        return type(value).__module__.split(".")[0], value

    for framework in ("numpy", "torch", "jax", "tensor"):
        if framework == "tensor" or importlib.util.find_spec(framework):
            server.method(kind_and_value, name=framework, framework=framework)

    @server.method(framework="tensor")
    def names(**inputs: tw.Tensor):
        return [tensor.name for tensor in inputs.values()]
