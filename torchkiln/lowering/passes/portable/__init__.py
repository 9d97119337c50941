"""The parts of the portable planner, which turns lazy tensors into ops that stock compilers know."""
