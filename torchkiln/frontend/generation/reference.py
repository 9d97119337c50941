"""The logits that transformers gives for a prompt and a few single tokens, and how near a generator's must be."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from torchkiln.errors import ExportError
from torchkiln.frontend.generation.importing import in_eval_mode
from torchkiln.frontend.generation.survey import Survey, sample_tokens

_SINGLE_TOKENS = 3
_COMPARED = 4  # positions at each end of the prompt
_SHORTEST, _LONGEST = 16, 1024  # prompts
_AFFORDABLE = 1e9  # multiplications
_BANNED = -1e30  # A logit below this rules its token out, and has no digits to compare.
_RUN = 32  # activations that share a scale, where they are rounded to bytes
_BYTE_STEP = 1 / 63  # of a run's largest value
# A difference is a share of the logits' spread. Any model may have the first; or else this many times its own.
_ALWAYS_ALLOWED, _TIMES_SENSITIVITY = 2e-4, 4
_PRODUCTS = (torch.matmul, Tensor.matmul, torch.bmm, torch.baddbmm, F.scaled_dot_product_attention, F.conv1d)


def _prompt_length(model: Any, found: Survey, max_length: int) -> int:
    """As long as costs little, since a window or a chunk shows its faults only when it is full."""
    weights = sum(each.numel() for each in (*model.parameters(), *model.buffers()) if each.dtype != torch.bool)
    for_each_score = sum(keys.shape[1] * (4 * keys.shape[3] + 200) for keys, _ in found.own.values())
    length = _LONGEST
    while length > _SHORTEST and length * (weights + length * for_each_score) > _AFFORDABLE:
        length //= 2
    return max(min(length, max_length * 3 // 4 - _SINGLE_TOKENS), 1)


class _Rounding(torch.overrides.TorchFunctionMode):
    """Disturbs what goes into each product, about as much as a generator's rounding does."""

    def __init__(self, epsilon: float, to_bytes: bool) -> None:
        super().__init__()
        self.epsilon, self.to_bytes, self.random = epsilon, to_bytes, torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.linear, torch.addmm):
            at = int(func is torch.addmm)
            args = (*args[:at], self._disturbed(args[at], self.to_bytes), *args[at + 1 :])
        elif func in _PRODUCTS:
            args = (*(self._disturbed(each, False) for each in args[:3]), *args[3:])
        return func(*args, **kwargs or {})

    def _disturbed(self, x: Any, to_bytes: bool) -> Any:
        if type(x) is not Tensor or not x.is_floating_point() or not x.numel():
            return x
        step = x.abs().float() * self.epsilon
        if to_bytes and x.shape[-1] % _RUN == 0:
            step = x.abs().unflatten(-1, (-1, _RUN)).amax(-1).repeat_interleave(_RUN, -1) * _BYTE_STEP
        return (x + step * (torch.rand(x.shape, generator=self.random) - 0.5)).to(x.dtype)


class Reference:
    """`tokens` are a prompt of `prompt_length` and then the single tokens. `positions` are those that are compared."""

    def __init__(self, model: Any, found: Survey, max_length: int) -> None:
        self._model, self._found = model, found
        self.prompt_length = length = _prompt_length(model, found, max_length)
        count = min(length + _SINGLE_TOKENS, max_length)
        self.tokens = sample_tokens(model if found.source is None else model.get_decoder(), count)
        self.source = found.source
        if self.source is not None and not found.reads_features:
            self.source = sample_tokens(model.get_encoder(), length)
        self._parts = {
            "at the start of a prompt": range(min(_COMPARED, length)),
            "at the end of a prompt": range(max(length - _COMPARED, 0), length),
            "for single tokens": range(length, count),
        }
        self.positions = sorted({position for part in self._parts.values() for position in part})
        try:
            self._expected = self._run(count)
        except Exception as error:  # whatever the model's own code raises
            raise ExportError(f"{type(model).__name__} fails on random tokens, in PyTorch itself: {error}") from error

    @torch.no_grad()
    def _run(self, count: int) -> dict[int, Tensor]:
        """The logits by position, as transformers' own loop computes them."""
        model, keyword, length = self._model, self._found.cache_keyword, self.prompt_length
        name = "input_ids" if self.source is None else "decoder_input_ids"
        more = {} if self.source is None else {model.main_input_name: self.source}
        logits: dict[int, Tensor] = {}
        for start, end in zip([0, *range(length, count)], range(length, count + 1), strict=True):
            if self._found.positions_keyword == "position_ids":
                more["position_ids"] = torch.arange(start, end)[None]
            output = model(**{name: self.tokens[:, start:end]}, **more, use_cache=True, return_dict=True)
            logits |= {at: output.logits[0, at - start].double() for at in self.positions if start <= at < end}
            more = {keyword: getattr(output, keyword)}
            if self.source is not None:
                more["encoder_outputs"] = BaseModelOutput(output.encoder_last_hidden_state)
        return logits

    @property
    def is_finite(self) -> bool:
        return all(each.max() < math.inf for each in self._expected.values())

    def _difference(self, position: int, logits: Any) -> float:
        expected, actual = self._expected[position], torch.as_tensor(logits).double()
        is_open = expected > _BANNED
        if not torch.equal(is_open, actual > _BANNED):
            return math.inf
        expected, actual = expected[is_open], actual[is_open]
        spread = torch.maximum((expected - expected.mean()).norm(), expected.norm() * 1e-3).clamp(min=1e-30)
        return float((actual - expected).norm() / spread)

    def disagreement(self, logits: dict[int, Any], epsilon: float, to_bytes: bool = False) -> str | None:
        """Says how `logits`, by position, differ by more than rounding explains; None if they do not.

        `epsilon` is the relative step of the arithmetic that made them, and `to_bytes` whether it rounds activations.
        """
        allowed, is_measured = _ALWAYS_ALLOWED, False
        for name, part in self._parts.items():
            # One rounding may send a token to another expert, so a part is judged by its middle position.
            differences = sorted(self._difference(at, logits[at]) for at in part if at in logits)
            difference = differences[len(differences) // 2] if differences else 0
            if difference > allowed and not is_measured:
                allowed, is_measured = max(allowed, _TIMES_SENSITIVITY * self._sensitivity(epsilon, to_bytes)), True
            if difference > allowed:
                return f"{name}, by {difference:.2g} of their spread, where rounding explains {allowed:.2g}"
        return None

    def _sensitivity(self, epsilon: float, to_bytes: bool) -> float:
        epsilon = 4 * max(epsilon, torch.finfo(self._model.dtype).eps)  # A sum rounds many times.
        with in_eval_mode(self._model), _Rounding(epsilon, to_bytes):
            disturbed = self._run(self.prompt_length)
        return max(filter(math.isfinite, (self._difference(*each) for each in disturbed.items())), default=0)
