"""Puts a generator's steps, with their cache in place, under transformers' own `generate`.

The loop calls `forward` with a cache, and goes on with the cache that comes back. Where the steps can serve, that is a
`StepCache`. Where they cannot, as for a prompt of pictures or embeddings, `forward` is compiled like any other method,
and fills an ordinary cache. The steps take that over at the first call that they do cover.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import pickle
import warnings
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
# These describe the pictures of a prompt, and mean nothing in a call without pictures.
_ABOUT_PICTURES = (
    *("image_grid_thw", "video_grid_thw", "second_per_grid_ts", "image_sizes", "pixel_attention_mask"),
    *("spatial_shapes", "vision_feature_layer", "vision_feature_select_strategy"),
)
_LEAST_ROWS = 8  # so that most batches and beams share a program


class _Plan(NamedTuple):
    max_length: int
    checks_drafts: bool  # then the loop reads more logits than the last, and goes back
    omits_prompt: bool  # from `max_length`


# By the cache that `generate` has made for its own use.
_plans: weakref.WeakKeyDictionary[Any, _Plan] = weakref.WeakKeyDictionary()


def methods_for(model: torch.nn.Module) -> dict[str, type[PythonMethod]]:
    """What the stand-in of a model that can generate holds, by the name of the method."""
    if not (hasattr(model, _CACHE_HOOK) and hasattr(model, _ENCODER_HOOK)):
        return {}
    return {"forward": _Forward, "generate": _Generate, _CACHE_HOOK: _PlanCache, _ENCODER_HOOK: _DeferEncoder}


def _is_set(value: Any) -> bool:
    return value is not None and value is not False


def _returns_its_cache_unseen(model: Any, config: Any) -> bool:
    """Whether a `generate` of the model's own, such as Whisper's, gets the loop's cache before we can exchange it."""
    return bool(config.return_dict_in_generate) and type(model).generate is not transformers.GenerationMixin.generate


def _ordinary(model: Any, cache: StepCache) -> Any:
    """The cache that transformers would have had by now."""
    empty = functools.partial(transformers.DynamicCache, config=model.config.get_text_config(decoder=True))
    is_double = model.config.is_encoder_decoder
    with dynamo_internals.without_function_modes():
        return cache.fill(transformers.EncoderDecoderCache(empty(), empty()) if is_double else empty())


class _Generate(PythonMethod):
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        if isinstance(cache := getattr(result, "cache", None), StepCache):
            result.cache = _ordinary(self.pair.original, cache)
        return result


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
        model = self.pair.original
        wants_more = config.output_attentions or config.output_hidden_states or _returns_its_cache_unseen(model, config)
        if not (model.config.is_encoder_decoder and is_plain) or wants_more:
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
        is_seen = is_given or config.is_assistant or _returns_its_cache_unseen(self.pair.original, config)
        is_ours = not (is_seen or config.cache_implementation)
        if is_ours and arguments.get("cache") is not None and (mode in _LOOPS or checks_drafts):
            _plans[arguments["cache"]] = _Plan(
                config.max_length, checks_drafts, arguments.get("inputs_embeds") is not None
            )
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
        cache: Any = kwargs.get("cache")
        is_in_our_loop = isinstance(cache, StepCache) or (isinstance(cache, transformers.Cache) and cache in _plans)
        inputs = self._step_inputs(kwargs) if is_in_our_loop and not args else None
        if inputs is not None and (plan := _plans.pop(cache, None)):
            cache = self._start(plan, cache, inputs[0], kwargs.get("encoder_outputs"))
        elif inputs is None and is_in_our_loop and int(cache.get_seq_length()):
            _plans.pop(cache, None)  # Later, beams would differ in tokens that the steps have not seen.
        if not isinstance(cache, StepCache):
            _run_deferred_encoder(kwargs)
            return super()._run(args, kwargs)
        if inputs is None:
            _run_deferred_encoder(kwargs)
            return super()._run(args, kwargs | {"cache": _ordinary(self.pair.original, cache)})
        with dynamo_internals.without_function_modes():
            logits = cache.append(*inputs, kwargs.get("logits_to_keep"))
        return CausalLMOutputWithPast(logits=logits, cache=cache)

    def _input_names(self) -> list[str]:
        return [f"decoder_{name}" if self.pair.original.config.is_encoder_decoder else name for name in _STEP_INPUTS]

    def _step_inputs(self, arguments: dict[str, Any]) -> tuple[Any, Any, Any] | None:
        """The tokens, mask and positions of a call that asks for no more than a step does."""
        model, names = self.pair.original, self._input_names()
        tokens, mask, positions = (arguments.get(name) for name in names)
        given = {name for name, value in arguments.items() if _is_set(value)}
        given -= {*names, *_STEP_SETTINGS, "encoder_outputs", "attention_mask", *_ABOUT_PICTURES}
        if model.training or tokens is None:
            return None
        # Where there may be pictures, type 0 is text. In a prompt it may also mean that tokens see those after them.
        is_marked_as_text = hasattr(model.config, "vision_config") and tokens.shape[-1] == 1
        for name in given & {"mm_token_type_ids", *["token_type_ids"] * is_marked_as_text}:
            given -= set() if arguments[name].any() else {name}
        if not arguments.get("mm_encoder_outputs"):
            given.discard("mm_encoder_outputs")
        if positions is not None and positions.dim() == 3 and (positions[-3:] == positions[-1]).all():
            positions = positions[-1]  # Text has one position in time, height and width.
        is_flat = all(each is None or (torch.is_tensor(each) and each.dim() == 2) for each in (tokens, mask, positions))
        return (tokens, mask, positions) if is_flat and not given else None

    def _start(self, plan: _Plan, ordinary: Any, tokens: torch.Tensor, encoded: Any) -> StepCache | None:
        """Takes over from the loop's `ordinary` cache. None if the steps cannot."""
        model, (rows, length), held = self.pair.original, tokens.shape, int(ordinary.get_seq_length())
        if model.config.is_encoder_decoder and (held or not isinstance(encoded, _Deferred)):
            return None
        source_length = encoded.source.shape[1] if encoded and not encoded.source.is_floating_point() else 0
        # After a prompt of embeddings, transformers' own limit counts only the new tokens.
        most = max(plan.max_length - 1 + held * plan.omits_prompt, source_length)
        try:
            checked_length(model, most)
        except ExportError:
            return None
        if (key := self._key(encoded)) is None:
            return None
        find = functools.partial(self._steps, key, rows, most, plan.checks_drafts)
        if (steps := find(max(held + length, source_length))) is None:
            return None
        if encoded and encoded.source.is_floating_point() and encoded.source.shape[1:] != steps.source_shape:
            return None
        sources = encoded and (encoded.source, encoded.mask, encoded.last_hidden_state)
        with dynamo_internals.without_function_modes():
            cache = StepCache(steps, find, rows, plan.checks_drafts, sources)
            return cache if not held or cache.take_over(ordinary) else None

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

    def _steps(self, key: str, rows: int, most: int, goes_back: bool, length: int) -> Steps | None:
        """With room for `length` tokens now. `most` is what the call may come to, and is within the model's limit."""
        if self._known[0] != key:
            self._known = key, []
        known, settings = self._known[1], self.runner.settings

        def accepts(artifact: Artifact) -> bool:
            description = Description.of(artifact)
            has_room = description.max_batch >= rows and description.max_length >= length
            return has_room and not (goes_back and description.ring_slots)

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
                        exported = _export(self.pair.original, rows, most, length, rings=not goes_back)
                        options: dict[str, Any] = {**settings.options, "cache": False} if name else settings.options
                        artifact = exported.compile(**options)
                except (ExportError, UnsupportedError) as error:
                    if known:
                        raise
                    warnings.warn(f"{title} will copy its cache at each token, since {error}", stacklevel=1)
                    known.append(None)
                    return None
            if name:
                Cache().put(entry, artifact)
        known.append(found := Steps(load(artifact, threads=settings.threads)))
        return found


def _export(model: torch.nn.Module, rows: int, most: int, length: int, rings: bool) -> ExportOutput:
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
        return export_steps(twin, capacity, batch, reorders=True, rings=rings, transfers=True)
