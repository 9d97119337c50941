"""Conversion patterns, a file for each family of ops. The registry imports them all."""
