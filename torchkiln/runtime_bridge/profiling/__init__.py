"""The time of each kernel of a call."""
