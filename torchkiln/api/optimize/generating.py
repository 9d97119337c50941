"""Puts a generator's steps, with their cache in place, under transformers' own `generate`.

The loop calls `forward` with a cache, and goes on with the cache that comes back. Where the steps can serve, that is a
`StepCache`. Where they cannot, as when the caller wants attentions or the cache itself, `forward` is compiled like any
other method, and keys and values go in and out as arguments.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import pickle
import weakref
from typing import Any, ClassVar, NamedTuple

import torch
import transformers
from transformers.generation import GenerationMode
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from torchkiln.api.exported import ExportOutput
from torchkiln.api.generation import export_steps
from torchkiln.api.jit import keys
from torchkiln.api.optimize.identity import Identity
from torchkiln.api.optimize.methods import PythonMethod, TracedMethod
from torchkiln.api.optimize.step_cache import StepCache, Steps
from torchkiln.errors import ExportError, UnsupportedError
from torchkiln.frontend import dynamo_internals
from torchkiln.frontend.generation.survey import checked_length
from torchkiln.frontend.isolation import isolated
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compiling.cache import Cache
from torchkiln.runtime_bridge.generation.description import Description
from torchkiln.runtime_bridge.module import load

_CACHE_HOOK, _ENCODER_HOOK = "_prepare_cache_for_generation", "_maybe_prepare_encoder_kwargs_for_generation"
_LOOPS = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
_STEP_INPUTS = ("input_ids", "attention_mask", "position_ids")
_STEP_SETTINGS = ("cache", "use_cache", "return_dict", "logits_to_keep")
_LEAST_ROWS = 8  # so that most batches and beams share a program


class _Plan(NamedTuple):
    max_length: int
    checks_drafts: bool  # then the loop reads more logits than the last


# By the empty cache that `generate` has made for its own use.
_plans: weakref.WeakKeyDictionary[Any, _Plan] = weakref.WeakKeyDictionary()


def methods_for(model: torch.nn.Module) -> dict[str, type[PythonMethod]]:
    """What the stand-in of a model that can generate holds, by the name of the method."""
    if not (hasattr(model, _CACHE_HOOK) and hasattr(model, _ENCODER_HOOK)):
        return {}
    return {"forward": _Forward, _CACHE_HOOK: _PlanCache, _ENCODER_HOOK: _DeferEncoder}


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


class _DeferEncoder(PythonMethod):
    def __call__(self, source: torch.Tensor, arguments: dict[str, Any], name: str | None, config: Any, /) -> Any:
        run = functools.partial(self.__wrapped__, source, dict(arguments), name, config)
        given = {key for key, value in arguments.items() if _is_set(value) and not key.startswith("decoder_")}
        is_plain = name == self.pair.original.main_input_name and given <= {"attention_mask", "use_cache"}
        if not (self.pair.original.config.is_encoder_decoder and is_plain) or config.return_dict_in_generate:
            return run()
        deferred: Any = _Deferred(torch.arange(len(source)))
        encode = functools.cache(lambda: run()["encoder_outputs"])
        deferred.__dict__.update(source=source, mask=arguments.get("attention_mask"), run=encode)
        return arguments | {"encoder_outputs": deferred}


class _PlanCache(PythonMethod):
    def __call__(self, config: Any, arguments: dict[str, Any], mode: Any, *args: Any, **kwargs: Any) -> Any:
        is_given = arguments.get("cache") is not None
        result = self.__wrapped__(config, arguments, mode, *args, **kwargs)
        checks_drafts = mode == GenerationMode.ASSISTED_GENERATION and not self.pair.original.config.is_encoder_decoder
        is_ours = not (is_given or config.return_dict_in_generate or config.cache_implementation)
        if is_ours and arguments.get("cache") is not None and (mode in _LOOPS or checks_drafts):
            _plans[arguments["cache"]] = _Plan(config.max_length, checks_drafts)
        else:
            _run_deferred_encoder(arguments)
        return result


class _Forward(TracedMethod):
    _identity: Identity | None = None
    _known: tuple[str, list[Steps | None]] = "", []  # for the model as it was last seen; None once it has been refused

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_identity": None, "_known": ("", [])}

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _run_deferred_encoder(kwargs)
        return super()._run_eagerly(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache = kwargs.get("cache")
        if cache is not None and (plan := _plans.pop(cache, None)) and not args:
            cache = self._start(plan, kwargs)
        if not isinstance(cache, StepCache):
            _run_deferred_encoder(kwargs)
            return super()._run(args, kwargs)
        tokens, mask, positions = map(kwargs.get, self._input_names())
        with dynamo_internals.without_function_modes():
            logits = cache.append(tokens, mask, positions, kwargs.get("logits_to_keep"))
        return CausalLMOutputWithPast(logits=logits, cache=cache)

    def _input_names(self) -> list[str]:
        return [f"decoder_{name}" if self.pair.original.config.is_encoder_decoder else name for name in _STEP_INPUTS]

    def _start(self, plan: _Plan, arguments: dict[str, Any]) -> StepCache | None:
        """None if the steps do not cover this call."""
        model, names = self.pair.original, self._input_names()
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
        if (key := self._key(encoded)) is None:
            return None
        find = functools.partial(self._steps, key, rows, max(plan.max_length - 1, source_length))
        if (steps := find(max(length, source_length))) is None:
            return None
        if encoded is None:
            return StepCache(steps, find, plan.checks_drafts)
        if encoded.source.is_floating_point() and encoded.source.shape[1:] != steps.source_shape:
            return None
        return StepCache(steps, find, plan.checks_drafts, (encoded.source, encoded.mask, encoded.last_hidden_state))

    def _key(self, encoded: _Deferred | None) -> str | None:
        """Stands for all that the model's steps would compute now. None if they could miss something that it does."""
        model = self.pair.original
        example = {self._input_names()[0]: torch.zeros(1, 2, dtype=torch.long), "use_cache": False}
        if encoded is not None:
            shape = encoded.source.shape[1:] if encoded.source.is_floating_point() else (2,)
            example[model.main_input_name] = encoded.source.new_zeros(1, *shape)
        if self._identity is None:
            self._identity = Identity(self.runner.settings)
            weakref.finalize(self, self._identity.close).atexit = False
        if (identity := self._identity.now(self._bound_to(model), example)) is None:
            return None
        # Some settings, such as the width of a sliding window, count only with a cache.
        settings = {name: value for name, value in vars(model.config).items() if name != "_name_or_path"}
        return repr((identity, settings, transformers.__version__))

    def _steps(self, key: str, rows: int, most: int, length: int) -> Steps | None:
        """With room for `length` tokens now. `most` is what the call may come to, and is within the model's limit."""
        if self._known[0] != key:
            self._known = key, []
        known, settings = self._known[1], self.runner.settings

        def accepts(artifact: Artifact) -> bool:
            description = Description.of(artifact)
            return description.max_batch >= rows and description.max_length >= length

        def find() -> Steps | None:
            return next((each for each in known if each and accepts(each.artifact)), None)

        if (found := find()) is not None or None in known:
            return found
        name = keys.disk_key(settings, key) if keys.uses_disk(settings) else None
        for number in itertools.count():  # The artifacts of one model differ in the sizes that they take.
            entry = f"{name}{number:x}"
            artifact = Cache().get(entry) if name else None
            if artifact is None or accepts(artifact):
                break
        if artifact is None:
            with isolated(), dynamo_internals.without_function_modes():
                if (found := find()) is not None:  # Another thread was compiling it.
                    return found
                title = f"{type(self.pair.original).__name__}.generate"
                try:
                    with self.runner.compiling("more rows or tokens" if known else None, title):
                        exported = _export(self.pair.original, rows, most, length)
                        options: dict[str, Any] = {**settings.options, "cache": False} if name else settings.options
                        artifact = exported.compile(**options)
                except (ExportError, UnsupportedError):
                    if known:
                        raise
                    known.append(None)
                    return None
            if name:
                Cache().put(entry, artifact)
        known.append(found := Steps(load(artifact, threads=settings.threads)))
        return found


def _export(model: torch.nn.Module, rows: int, most: int, length: int) -> ExportOutput:
    capacity = checked_length(model, None)
    while capacity < length:
        capacity *= 4
    try:
        checked_length(model, capacity)
    except ExportError:
        capacity = most
    batch = max(_LEAST_ROWS, 1 << (rows - 1).bit_length())
    with torch.inference_mode(False):
        try:
            twin = copy.deepcopy(model)  # An export swaps weights for fakes, while other threads may call the model.
        except (TypeError, RuntimeError, pickle.PicklingError) as error:
            raise ExportError(f"the model cannot be copied: {error}") from error
        return export_steps(twin, capacity, batch, reorders=True)
