"""A loaded artifact at work: devices, contexts, calls and state."""
