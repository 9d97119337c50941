"""The entry point of `torch.compile(model, backend="torchkiln")`."""

from torchkiln.api.backend import backend

__all__ = ["backend"]
