"""Reductions, norms, counts and losses."""
