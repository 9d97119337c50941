"""Drives IREE's compiler, and loads and calls what it makes. Only the `compiling` subpackage needs the compiler."""
