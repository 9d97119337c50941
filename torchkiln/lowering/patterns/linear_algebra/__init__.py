"""Factorizations and transforms."""
