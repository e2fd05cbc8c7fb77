"""The wire format: tensorwire.proto and the code generated from it by `make protos`."""
