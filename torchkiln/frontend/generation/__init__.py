"""A transformers model as methods over a key-value cache of fixed capacity."""
