"""Host code as commands on memory that we lay out ourselves, which spares IREE's scheduler most of a build's time.

Saved MLIR, and a build that a user's flags steer, get host code on tensors instead, from `emit/host.py`.
"""
