"""Traces forward and backward as the method `gradients`, on which every other way to train is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchkiln.common.signature import Tree
from torchkiln.common.training import GRADIENTS
from torchkiln.errors import ExportError
from torchkiln.frontend.capture import custom_gradients
from torchkiln.frontend.capture.exporting import describe
from torchkiln.frontend.decompositions.trained_attention import WholeAttention
from torchkiln.frontend.tracing import structure
from torchkiln.frontend.tracing.losses import ONLY_LOSS_IS_KEPT
from torchkiln.frontend.tracing.methods import HeldTensor, HeldTensors, trace_method
from torchkiln.frontend.tracing.tracer import current_recorder
from torchkiln.frontend.training import recomputation


class Backward:
    """The method's outputs are the loss, the model's other results if they are kept, and the gradients."""

    def __init__(
        self,
        model: torch.nn.Module,
        capture: Callable[[], ExportedProgram],
        trainable: Sequence[HeldTensor],
        held_tensors: HeldTensors,
        supported: frozenset[str],
        keep_results: bool,
    ) -> None:
        self._trainable, self._keep_results = trainable, keep_results
        self.is_refused = False
        with custom_gradients.preserving(model) as functions, torch.inference_mode(False), torch.enable_grad():
            with recomputation.noting_checkpoints():
                program = capture()
            program.graph_module.meta["torchkiln.functions"] = functions
            program.graph_module.meta[ONLY_LOSS_IS_KEPT] = not keep_results
            # The fused attention kernel that PyTorch would pick has a backward op of its own.
            with sdpa_kernel(SDPBackend.MATH), recomputation.tagging_checkpoints(program):
                self.method = method = trace_method(GRADIENTS, program, held_tensors, supported, self._run)
        results, gradients = method.result["items"]
        method.result = method.result | {"items": [results["items"][0], gradients]}
        method.output_names[0] = "result[0]"
        self.result_count = sum("index" in tree for tree in results["items"])
        self.results: Tree | None = None
        if keep_results:
            remaining = iter(results["items"])
            self.results = structure.describe(
                structure.own_result(program.call_spec.out_spec), "result", lambda _: next(remaining)
            )
        pairs = zip(trainable, gradients["items"], strict=True)
        self.gradient_names = {held: method.output_names[tree["index"]] for held, tree in pairs if "index" in tree}
        if stored := method.output_names[len(method.result_positions) :]:
            raise ExportError(
                f"the model stores a tensor in {stored[0]}, which a training step cannot hand back; return it after "
                "the loss instead, and export with keep_results=True"
            )
        del method.result_positions[self.result_count :]

    def _run(self, forward: Callable[[], list[Any]], tensors: dict[HeldTensor, Tensor]) -> Any:
        wanted = [tensors[held].requires_grad_() for held in self._trainable]
        with WholeAttention():
            results = forward()
        loss = next(iter(results), None)
        if not isinstance(loss, Tensor) or not loss.is_floating_point() or loss.numel() != 1:
            raise ExportError(f"the model's first result must be the loss, a single number, but it is {describe(loss)}")
        # The refusals are reported later, all at once.
        self.is_refused = any(node.refusal for node in current_recorder().graph.nodes)
        gradients: Sequence[Tensor | None] = [None] * len(wanted)
        if loss.requires_grad and wanted and not self.is_refused:
            try:
                with torch.autograd.set_multithreading_enabled(False):
                    gradients = torch.autograd.grad(loss, wanted, allow_unused=True)
            except RuntimeError as error:
                raise ExportError(f"PyTorch cannot trace the model's backward pass: {error}") from error
        names = (held.names[0] for held in self._trainable)
        return results if self._keep_results else [loss], dict(zip(names, gradients, strict=True))

    def finish(self) -> dict[HeldTensor, str]:
        """Once the graph is optimized, makes the new values of state further outputs, and returns their names."""
        method = self.method
        recomputation.recompute(method)
        count, given = len(method.input_names), len(method.output_names)
        changed = dict(zip(method.changed, method.graph.outputs[given:], strict=True))
        of_state = [position for position in changed if position >= count]
        method.changed = [position for position in changed if position < count]
        method.graph.outputs[given:] = [changed[position] for position in (*of_state, *method.changed)]
        names = {held: f"state[{held.names[0]!r}]" for held in (method.held[at - count] for at in of_state)}
        method.output_names += names.values()
        return names
