"""The base of what a stand-in's modules hold in place of their methods."""

from __future__ import annotations

import types
from typing import Any

import torch


class Replacement:
    """Sets itself on the instance, so that the module keeps its class, and can be copied and pickled."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module, self.__name__ = module, name
        self._own = vars(module).get(name)  # a method that was set on the instance before
        vars(module)[name] = self

    @property
    def __wrapped__(self) -> Any:
        """The method that it replaces. Libraries read the signature of `forward` to choose what to pass."""
        return self._own or types.MethodType(getattr(type(self.module), self.__name__), self.module)

    def remove(self) -> None:
        if self._own is None:
            del vars(self.module)[self.__name__]
        else:
            vars(self.module)[self.__name__] = self._own
