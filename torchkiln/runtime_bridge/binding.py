"""IREE's native runtime, without the `iree.runtime` package, which spends seconds on importing ml_dtypes."""

from iree._runtime.libs import _runtime as rt
from iree._runtime_libs.version import VERSION as RUNTIME_VERSION

__all__ = ["IREE_ERRORS", "RUNTIME_VERSION", "rt"]

# What the bindings raise for a status that is not OK.
IREE_ERRORS = (ValueError, RuntimeError, IndexError)
