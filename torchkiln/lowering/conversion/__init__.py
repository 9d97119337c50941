"""Reads the torch dialect, and calls a pattern for each op."""
