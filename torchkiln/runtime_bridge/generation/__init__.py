"""Generating tokens from a compiled model, without torch."""

from torchkiln.runtime_bridge.generation.generator import Generator, load_generator

__all__ = ["Generator", "load_generator"]
