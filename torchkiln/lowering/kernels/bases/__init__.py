"""Base classes that several kernels share."""
