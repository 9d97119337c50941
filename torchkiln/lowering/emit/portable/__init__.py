"""Writing a portable plan in upstream dialects, for any target of any MLIR compiler."""
