"""Tensors, their encoding, memory and links. Knows nothing of servers or clients."""
