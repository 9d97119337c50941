"""Rewriting our torch dialect for iree-compile and torch-mlir, when it is saved."""
