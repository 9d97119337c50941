"""Scans, sorts and searches."""
