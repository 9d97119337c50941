"""Reductions, scans, sorts and losses."""
