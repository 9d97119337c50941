"""The instructions that only some CPUs have. `common/cpus.py` says which."""
