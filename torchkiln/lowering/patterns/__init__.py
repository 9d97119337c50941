"""Conversion patterns, a folder for each family of ops. The registry imports them all."""
