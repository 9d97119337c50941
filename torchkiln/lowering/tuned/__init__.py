"""Our own vector kernels, generated from a description of the target."""
