"""Races torchkiln against other ways to run PyTorch models on a CPU. Run it with `make bench`."""
