"""Our own vector kernels, a file each. `interface.py` says what a kernel is, and `choice.py` lists them."""
