"""Runs the user's model beside its captured graph, and leaves no trace of either run."""
