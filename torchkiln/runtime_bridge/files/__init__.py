"""Files of named tensors, and telling what a file is."""
