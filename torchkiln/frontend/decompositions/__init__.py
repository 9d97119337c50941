"""Our own decompositions: PyTorch functions that say what an op does in terms of other ops.

Every module of this package is loaded on first use. A decomposition is called with the op's arguments as PyTorch's
dispatcher passes them (trailing defaults left out, keyword-only arguments by keyword). It takes precedence over a
pattern and over PyTorch's decomposition. It may use in-place ops, the op itself with other arguments, and
`frontend.control_flow`. It returns NotImplemented to pass, and raises NotImplementedError(reason) to refuse the op.
"""

from torchkiln.frontend.tracing.registry import decomposition

__all__ = ["decomposition"]
