"""Fuzzing of our own decoders: `python -m tests.fuzz` for the long form.

A target is a module with `seeds()`, which the real encoders make, and `run(case)`. A case is a
list of steps, and a step is a dataclass that holds messages and values as structures, so that a
mutation seldom ends in protobuf's parser. A finding ends with its case: once it is fixed, add that
to the target's `ONCE_FAILED`.
"""

TARGETS = ("frames", "session", "inference", "store", "files")
