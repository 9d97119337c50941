"""Writing a plan as MLIR."""
