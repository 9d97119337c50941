"""Rewrites of a traced graph."""
