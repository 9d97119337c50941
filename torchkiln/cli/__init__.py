"""The `torchkiln` command."""
