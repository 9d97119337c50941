"""Runs PyTorch's operator database (OpInfo) through the public API. Start it with `make conformance`."""
