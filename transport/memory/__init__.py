"""The memory that received tensors live in, and its pools."""
