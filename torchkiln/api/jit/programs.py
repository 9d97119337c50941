"""Finds or compiles an artifact for each call of a graph, and loads it once for each set of weights."""

from __future__ import annotations

import collections
import itertools
import math
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchkiln.api.jit import keys, weights
from torchkiln.api.jit.forms import Form, export_form, takes, weight_name
from torchkiln.api.jit.settings import Settings
from torchkiln.common import panels
from torchkiln.common.collector import give_back_memory
from torchkiln.common.panels import Panels
from torchkiln.common.timing import timed
from torchkiln.errors import ExportError, UnsupportedError
from torchkiln.frontend import dynamo_internals, torch_internals
from torchkiln.frontend.dynamo_internals import example
from torchkiln.frontend.isolation import isolated
from torchkiln.runtime_bridge import trees
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compiling import driver
from torchkiln.runtime_bridge.compiling.cache import Cache
from torchkiln.runtime_bridge.module import LoadedModule
from torchkiln.runtime_bridge.weights import LentWeights

_REMEMBERED_SHAPES = 4096
_RESTLESS_CALLS = 3  # A weight that has changed before so many calls in a row is passed as an argument from then on.


class _Variant:
    """An artifact. One graph may need several, because an export can assume more about sizes than Dynamo does."""

    def __init__(self, form: Form, artifact: Artifact) -> None:
        self.form, self.artifact = form, artifact
        self.draws = any(entry.role == "generator" for entry in artifact.metadata.signature.state)
        self.method = artifact.metadata.signature.methods[0]
        self._verdicts: dict[tuple[torch.Size, ...], bool] = {}

    def inputs(self, arguments: Sequence[Any]) -> list[torch.Tensor] | None:
        """None if it does not take this call."""
        if (inputs := self.form.inputs(arguments)) is None:
            return None
        shapes = tuple([tensor.shape for tensor in inputs])
        if (verdict := self._verdicts.get(shapes)) is None or self.method.layouts:
            if len(self._verdicts) >= _REMEMBERED_SHAPES:
                self._verdicts.clear()
            verdict = self._verdicts[shapes] = takes(self.method, inputs)
        return inputs if verdict else None


class _Binding:
    """The artifacts that are loaded with one set of weights. Repeated blocks share a program, and have one each."""

    def __init__(
        self,
        frozen: tuple[int, ...],
        arguments: Sequence[Any],
        changes: collections.Counter[int],
        variants: list[_Variant],
    ) -> None:
        self.frozen, self.variants = frozen, variants
        self.changes = changes  # by position: before how many calls in a row the weight has changed
        self.seen = weights.WeightsSeen([arguments[at] for at in frozen])
        self.loaded: dict[_Variant, tuple[Any, Any]] = {}  # each module and its method


class Program:
    """`module` changes none of its inputs, and its results are new tensors. `freezable` are positions of weights."""

    def __init__(self, module: GraphModule, freezable: Collection[int], key: str | None) -> None:
        self._module, self._key = module, key
        examples = [example(node) for node in module.graph.find_nodes(op="placeholder")]
        self._freezable = tuple(sorted(freezable, key=lambda at: -math.prod(examples[at].shape)))
        # The kernels for 4- and 8-bit weights need to know their values, so those artifacts serve one set alone.
        self._holds_weights = any(
            examples[at].dtype in (torch.int8, torch.uint8) and examples[at].dim() > 1 for at in freezable
        )
        self._variants: list[_Variant] = []
        self._bindings: dict[int | None, _Binding] = {}  # by the address of the largest weight
        self._replaced = 0  # before how many calls in a row that weight has been replaced and freed
        self._reason: str | None = None

    def __call__(self, arguments: Sequence[Any], settings: Settings) -> list[Any]:
        with torch_internals.without_function_modes():
            binding = self._binding(arguments)
            for variant in binding.variants:
                if variant.form.weights == binding.frozen and (inputs := variant.inputs(arguments)) is not None:
                    loaded, method = binding.loaded.get(variant) or self._load(variant, binding, arguments, settings)
                    if variant.draws:
                        loaded.manual_seed(int(torch.randint(2**62, ())))  # so that torch.manual_seed repeats a run
                    return trees.unflatten(variant.method.result, method.call_flat(inputs))
        with dynamo_internals.without_function_modes():
            self._add_variant(binding, arguments, settings)
        give_back_memory()
        return self(arguments, settings)

    def _binding(self, arguments: Sequence[Any]) -> _Binding:
        largest = self._freezable[:1]
        place = weights.address(arguments[largest[0]]) if largest else None
        if (before := self._bindings.get(place)) is not None:
            changed = [before.frozen[at] for at in before.seen.changed([arguments[at] for at in before.frozen])]
            if not changed:
                before.changes.clear()
                return before
            changes = collections.Counter({at: before.changes[at] + 1 for at in changed})
        else:
            changes, self._replaced = collections.Counter(dict.fromkeys(largest, self._replaced)), 0
        restless = {at for at, count in changes.items() if count >= _RESTLESS_CALLS}
        if restless and dynamo_internals.stance() != "fail_on_recompile":
            self._stop_freezing(restless)
            self._reason = "a weight changes before every call"
            return self._binding(arguments)
        weights.move_out_of_files([arguments[at] for at in self._freezable])
        frozen = tuple(at for at in self._freezable if weights.start_watching(arguments[at]))
        if len(frozen) < len(self._freezable):
            self._reason = "a weight shares its memory with NumPy or another process, so it is packed at each call"
        if largest:
            place = weights.address(arguments[largest[0]])
            if place not in self._bindings:
                weakref.finalize(arguments[largest[0]].untyped_storage(), Program._unload, weakref.ref(self), place)
        variants = [] if self._holds_weights else self._variants
        binding = self._bindings[place] = _Binding(frozen, arguments, changes, variants)
        return binding

    def _stop_freezing(self, positions: Collection[int]) -> None:
        self._freezable = tuple(at for at in self._freezable if at not in positions)
        self._bindings.clear()

    @staticmethod
    def _unload(reference: weakref.ref[Program], place: int) -> None:
        if (program := reference()) is not None and (binding := program._bindings.pop(place, None)) is not None:
            program._replaced = max(binding.changes.values(), default=0) + 1

    @timed("load")
    def _load(self, variant: _Variant, binding: _Binding, arguments: Sequence[Any], settings: Settings) -> Any:
        named = {weight_name(at): arguments[at] for at in binding.frozen}
        lent = LentWeights({name: weights.borrowed(tensor) for name, tensor in named.items()})
        recipes = variant.artifact.metadata.extras.get(panels.KEY, ())
        lent.panels = weights.in_panels(named, map(Panels.from_json, recipes))
        has_weights = bool(variant.artifact.metadata.external)
        loaded = LoadedModule(variant.artifact, settings.threads, lent if has_weights else None, seed=0)
        binding.loaded[variant] = loaded, loaded["main"]
        return binding.loaded[variant]

    def _add_variant(self, binding: _Binding, arguments: Sequence[Any], settings: Settings) -> None:
        frozen, variants = binding.frozen, binding.variants
        held = {weight_name(at): arguments[at] for at in frozen if self._holds_weights}
        forms = Form.for_call(self._module, frozen, arguments)
        is_stored = self._key is not None and keys.uses_disk(settings)
        free_entries = {}
        for form in forms if is_stored else ():
            name = keys.disk_key(settings, self._key, form, tensors=held)
            for number in itertools.count():  # The artifacts of one form differ in the sizes that they take.
                free_entries[form] = f"{name}{number:x}"
                if (artifact := Cache().get(free_entries[form])) is None:
                    break
                if (stored := _Variant(form, artifact)).inputs(arguments) is not None:
                    variants.append(stored)
                    return
        known = len(variants)
        with isolated(runs_users_code=self._key is None):
            if len(variants) > known:  # Another thread was compiling this graph.
                return
            with settings.compiling(self._reason or ("other sizes or numbers" if known else None)):
                form, artifact = self._compile(
                    forms, arguments, settings.options | ({"cache": False} if is_stored else {})
                )
            self._reason = None
            state = artifact.metadata.signature.state
            unchanged = {each.slot for each in artifact.metadata.external if each.read_only}
            names = {entry.spec.name for slot, entry in enumerate(state) if slot not in unchanged}
            if written := [at for at in frozen if weight_name(at) in names]:
                # An op such as batch norm has changed them without counting a version, so Dynamo did not see it.
                return self._stop_freezing(written)
            if is_stored:
                Cache().put(free_entries[form], artifact)
            variants.append(_Variant(form, artifact))

    def _compile(self, forms: list[Form], arguments: Sequence[Any], options: dict[str, Any]) -> tuple[Form, Artifact]:
        driver.warm_up()
        for form in forms[:-1]:
            try:
                return form, export_form(self._module, form, arguments, self._holds_weights).compile(**options)
            except (ExportError, UnsupportedError):
                continue
        return forms[-1], export_form(self._module, forms[-1], arguments, self._holds_weights).compile(**options)
