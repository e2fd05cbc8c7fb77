"""Benchmarks of tensorwire beside other ways to move tensors. Run `python -m benchmarks`."""
