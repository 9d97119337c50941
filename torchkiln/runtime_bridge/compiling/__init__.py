"""Turns lowered MLIR into an artifact with IREE's compiler."""
