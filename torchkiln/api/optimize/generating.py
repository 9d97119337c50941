"""Puts a generator's steps, with their cache in place, under transformers' own `generate`.

The loop calls `forward` with a cache, and goes on with the cache that comes back. Where the steps can serve, that is a
`StepCache`. Where they cannot, as when the caller wants attentions or the cache itself, `forward` is compiled like any
other method, and keys and values go in and out as arguments.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import Any, ClassVar, NamedTuple

import torch
from transformers.generation import GenerationMode
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from torchkiln.api.generation import export_steps
from torchkiln.api.optimize.methods import CompiledMethod
from torchkiln.api.optimize.replacement import Replacement
from torchkiln.api.optimize.source import COMPILING, Source
from torchkiln.api.optimize.step_cache import StepCache, Steps
from torchkiln.errors import ExportError, UnsupportedError
from torchkiln.frontend.generation.survey import checked_length
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.generation.description import Description

_CACHE_HOOK, _ENCODER_HOOK = "_prepare_cache_for_generation", "_maybe_prepare_encoder_kwargs_for_generation"
_LOOPS = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
_STEP_INPUTS = ("input_ids", "attention_mask", "position_ids")
_STEP_SETTINGS = ("cache", "use_cache", "return_dict", "logits_to_keep")
_LEAST_SHARED_ROWS = 4  # so that most batches and beams share a program


class _Plan(NamedTuple):
    max_length: int
    checks_drafts: bool  # then the loop reads more logits than the last


# By the empty cache that `generate` has made for its own use.
_plans: weakref.WeakKeyDictionary[Any, _Plan] = weakref.WeakKeyDictionary()


def install(source: Source, model: torch.nn.Module) -> None:
    """In place of the `CompiledMethod` that `forward` would get."""
    _Forward(source, model, "forward")
    if hasattr(model, _CACHE_HOOK) and hasattr(model, _ENCODER_HOOK):
        _PlanCache(model, _CACHE_HOOK)
        _DeferEncoder(model, _ENCODER_HOOK)


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


@dataclasses.dataclass
class _Deferred(BaseModelOutput):
    """The steps run the encoder themselves. Meanwhile, each hidden state is its input's number, which beams repeat."""

    source: ClassVar[torch.Tensor]  # These are set on the instance, but are not fields, which would be repeated too.
    mask: ClassVar[torch.Tensor | None]
    run: ClassVar[Any]  # gives the encoder's real output


def _run_deferred_encoder(arguments: dict[str, Any]) -> None:
    if isinstance(deferred := arguments.get("encoder_outputs"), _Deferred):
        numbers, real = deferred.last_hidden_state, deferred.run()
        held = {name: value[numbers] if torch.is_tensor(value) else value for name, value in real.items()}
        arguments["encoder_outputs"] = type(real)(**held)


class _DeferEncoder(Replacement):
    def __call__(self, source: torch.Tensor, arguments: dict[str, Any], name: str | None, config: Any, /) -> Any:
        run = functools.partial(self.__wrapped__, source, dict(arguments), name, config)
        given = {key for key, value in arguments.items() if _is_set(value) and not key.startswith("decoder_")}
        is_plain = name == self.module.main_input_name and given <= {"attention_mask", "use_cache"}
        if not (self.module.config.is_encoder_decoder and is_plain) or config.return_dict_in_generate:
            return run()
        deferred: Any = _Deferred(torch.arange(len(source)))
        encode = functools.cache(lambda: run()["encoder_outputs"])
        deferred.__dict__.update(source=source, mask=arguments.get("attention_mask"), run=encode)
        return arguments | {"encoder_outputs": deferred}


class _PlanCache(Replacement):
    def __call__(self, config: Any, arguments: dict[str, Any], mode: Any, *args: Any, **kwargs: Any) -> Any:
        is_given = arguments.get("cache") is not None
        result = self.__wrapped__(config, arguments, mode, *args, **kwargs)
        checks_drafts = mode == GenerationMode.ASSISTED_GENERATION and not self.module.config.is_encoder_decoder
        is_ours = not (is_given or config.return_dict_in_generate or config.cache_implementation)
        if is_ours and arguments.get("cache") is not None and (mode in _LOOPS or checks_drafts):
            _plans[arguments["cache"]] = _Plan(config.max_length, checks_drafts)
        else:
            _run_deferred_encoder(arguments)
        return result


class _Forward(CompiledMethod):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if cache is not None and (plan := _plans.pop(cache, None)) and not args:
            cache = self._start(plan, kwargs)
        if not isinstance(cache, StepCache):
            _run_deferred_encoder(kwargs)
            return super().__call__(*args, **kwargs)
        tokens, mask, positions = map(kwargs.get, self._input_names())
        logits = cache.append(tokens, mask, positions, kwargs.get("logits_to_keep"))
        return CausalLMOutputWithPast(logits=logits, cache=cache)

    def _input_names(self) -> list[str]:
        return [f"decoder_{name}" if self.module.config.is_encoder_decoder else name for name in _STEP_INPUTS]

    def _start(self, plan: _Plan, arguments: dict[str, Any]) -> StepCache | None:
        """None if the steps do not cover this call."""
        model, names = self.module, self._input_names()
        encoded = arguments.get("encoder_outputs")
        given = {name for name, value in arguments.items() if _is_set(value)}
        if (
            model.training
            or names[0] not in given
            or not given <= {*names, *_STEP_SETTINGS, "encoder_outputs", "attention_mask"}
            or any(arguments[name].dim() != 2 for name in given & set(names))
            or model.config.is_encoder_decoder != isinstance(encoded, _Deferred)
        ):
            return None
        rows, length = arguments[names[0]].shape
        source_length = encoded.source.shape[1] if encoded and not encoded.source.is_floating_point() else 0
        try:
            checked_length(model, max(plan.max_length - 1, source_length))
        except ExportError:
            return None
        self.source.refresh()
        find = functools.partial(self._steps, rows, max(plan.max_length - 1, source_length))
        if (steps := find(max(length, source_length))) is None:
            return None
        if encoded is None:
            return StepCache(steps, find, plan.checks_drafts)
        if encoded.source.is_floating_point() and encoded.source.shape[1:] != steps.source_shape:
            return None
        return StepCache(steps, find, plan.checks_drafts, (encoded.source, encoded.mask, encoded.last_hidden_state))

    def _steps(self, rows: int, most: int, length: int) -> Steps | None:
        """With room for `length` tokens now. `most` is what the call may come to, and is within the model's limit."""

        def accepts(artifact: Artifact) -> bool:
            description = Description.of(artifact)
            return description.max_batch >= rows and description.max_length >= length

        def export(model: torch.nn.Module) -> Any:
            capacity = checked_length(model, None)
            while capacity < length:
                capacity *= 4
            try:
                checked_length(model, capacity)
            except ExportError:
                capacity = most
            batch = 1 if rows == 1 else max(_LEAST_SHARED_ROWS, 1 << (rows - 1).bit_length())
            return export_steps(model, capacity, batch, reorders=batch > 1)

        with COMPILING:
            known = self.source.programs.setdefault((self.module, "steps"), [])
            if None in known:
                return None
            if (found := next((each for each in known if accepts(each.artifact)), None)) is None:
                try:
                    found = Steps(self.source.load(self.module, "generate", None, accepts, export))
                except (ExportError, UnsupportedError):
                    if known:
                        raise
                known.append(found)
            return found
