"""Says why a model could not be captured."""

from __future__ import annotations

import re
import traceback
from pathlib import Path
from typing import Any

import torch

from torchkiln.errors import USE_OPTIMIZE, ExportError
from torchkiln.frontend import torch_internals
from torchkiln.frontend.capture.entry import Entry
from torchkiln.frontend.capture.examples import misfit
from torchkiln.frontend.proof.running import as_exported, copied
from torchkiln.frontend.proof.sandbox import OpWatch, Sandbox
from torchkiln.frontend.torch_internals import OpOverload
from torchkiln.frontend.tracing.locations import is_users_file

_WEIGHTED = re.compile("linear$|conv|mm$|matmul|mv$|dot|einsum|_norm$|lstm|gru|rnn|prelu")


def mixes_dtypes(node: torch.fx.Node) -> bool:
    """Eager refuses mixed dtypes in layers with weights, where tracing often lets them pass."""
    if not isinstance(node.target, OpOverload) or not _WEIGHTED.search(torch_internals.base_name(node.target)):
        return False
    examples = [operand.meta.get("val") for operand in node.all_input_nodes]
    return len({example.dtype for example in examples if isinstance(example, torch.Tensor)} - {torch.bool}) > 1


def needs_data(error: BaseException) -> bool:
    return "DataDependent" in type(error).__name__


def scope_needing(error: BaseException, *builtins: str) -> dict[str, Any] | None:
    """The globals of the model's code that may have failed in one of these, on a value that depends on data."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if is_users_file(frame.f_code.co_filename)]
    names = {*builtins} & {*frames[-1].f_code.co_names} - frames[-1].f_globals.keys() if frames else ()
    return frames[-1].f_globals if needs_data(error) and names else None


def _where(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    return f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""


def refuse_misfit(entry: Entry, sandbox: Sandbox, given: Any, examples: Any) -> None:
    """Raises if the model fails in eager too."""
    for grad_mode in dict.fromkeys([False, torch.is_grad_enabled()]):
        with sandbox.undone(), as_exported(grad_mode), OpWatch(sandbox):
            try:
                entry.call(*copied(examples))
                return
            except Exception as error:
                failure = error
    raise ExportError(misfit(entry, given[0], given[1], f"{failure}{_where(failure)}")) from failure


def explained(error: Exception, root: torch.nn.Module) -> ExportError:
    reason = "\n".join(str(error).strip().split("\n")[:12])
    first_line = reason.partition("\n")[0]
    frames = traceback.extract_tb(error.__traceback__)
    if needs_data(error):
        reason = (
            "Python code branches on, or needs the value of, a tensor's data. Use torch.cond, torch.while_loop or "
            "torch.where, or state what is known with torch._check. With fix_values=True, such a value is fixed to the "
            f"example's and checked on each call. ({first_line})"
        )
    elif "numpy" in first_line.lower() or any("numpy" in Path(frame.filename).parts for frame in frames):
        reason = f"it computes with NumPy, which a graph of PyTorch's ops cannot hold. ({first_line})"
    elif "sparse" in reason.lower():
        reason = f"it uses a sparse tensor, and only dense ones compile. ({first_line})"
    elif scripted := [name for name, each in root.named_modules() if isinstance(each, torch.jit.ScriptModule)]:
        reason = f"its layer {scripted[0]} is TorchScript; use the nn.Module that it was made from. ({first_line})"
    elif "TorchScript" in str(error):
        reason = f"it calls a TorchScript function; call the Python function that it was made from. ({first_line})"
    return ExportError(
        f"torch.export cannot capture the model, which does run in eager: {reason}{_where(error)}\n{USE_OPTIMIZE}"
    )
