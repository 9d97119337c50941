"""Linalg for any target, which IREE schedules itself."""
