"""What each kind of layer keeps between steps, in buffers, behind the interface of transformers' caches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils

from torchkiln.frontend.generation.survey import Pair, States


def _untouched_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy's zeros take no memory until they are written."""
    return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(dtype)


def _rows_of(buffer: Tensor, rows: Tensor) -> Tensor:
    return buffer if len(buffer) == 1 else buffer.index_select(0, rows)


def _fits_f16(sample: Tensor) -> bool:
    """Whether each feature's largest value is a normal f16, with room to grow 16 times."""
    largest, limits = sample.abs().amax((0, 2)), torch.finfo(torch.float16)
    return bool(((largest == 0) | ((largest >= limits.smallest_normal) & (largest <= limits.max / 16))).all())


class KeyStore(torch.nn.Module):
    """One layer's keys and values, each [rows, heads, slots, features]. With too few slots for a text, it is a ring."""

    def __init__(self, sample: Pair, rows: int, slots: int, may_narrow: bool) -> None:
        super().__init__()
        self.dtype, self.slots = sample[0].dtype, slots
        for name, like in zip(("keys", "values"), sample, strict=True):
            stored = torch.float16 if may_narrow and self.dtype == torch.float32 and _fits_f16(like) else self.dtype
            self.register_buffer(name, _untouched_zeros((rows, like.shape[1], slots, like.shape[3]), stored))

    def write(self, new: Pair, rows: Tensor, slots: Tensor) -> None:
        for buffer, part in zip((self.keys, self.values), new, strict=True):
            if buffer.dtype != part.dtype:  # A NaN always reaches the logits, where a softmax may hide an infinity.
                part = torch.where(part.abs() > torch.finfo(buffer.dtype).max, math.nan, part).to(buffer.dtype)
            if len(buffer) == 1:
                buffer.index_copy_(2, slots, part)
            else:
                buffer[rows[:, None], :, slots] = part.transpose(1, 2)

    def read(self, rows: Tensor, slots: Tensor | None = None) -> Pair:
        chosen = (_rows_of(buffer, rows) for buffer in (self.keys, self.values))
        keys, values = ((each if slots is None else each.index_select(2, slots)).to(self.dtype) for each in chosen)
        return keys, values

    def contents(self, rows: Tensor, columns: Tensor) -> list[Tensor]:
        """A ring gives other keys in place of those that it no longer has."""
        return [*self.read(rows, columns % self.slots)]

    def restore(self, contents: Pair, rows: Tensor, is_ring: bool) -> None:
        columns = torch.arange(contents[0].shape[2])
        if is_ring:  # Each slot takes the last column that falls on it.
            last, slots = columns.shape[0] - 1, torch.arange(self.slots)
            columns = (last - (last - slots) % self.slots).clamp(min=0)
            self.write((contents[0].index_select(2, columns), contents[1].index_select(2, columns)), rows, slots)
        else:
            self.write(contents, rows, columns)

    def reorder(self, sources: Tensor, slots: Tensor) -> None:
        rows = torch.arange(sources.shape[0])
        for buffer in (self.keys, self.values):
            buffer[rows[:, None], :, slots] = buffer[sources[:, None], :, slots]


class StateStore(torch.nn.Module):
    """States of a fixed size for each row: a convolution's last inputs, or what a recurrence has summed.

    If they are `turned`, their last two axes are swapped in memory, so that the one that fills vectors is innermost.
    """

    def __init__(self, samples: dict[int, Tensor], rows: int, turned: bool) -> None:
        super().__init__()
        self.numbers, self.turned = tuple(samples), turned
        for number, sample in samples.items():
            self.register_buffer(
                f"state{number}", _untouched_zeros((rows, *self._turn(sample).shape[1:]), sample.dtype)
            )

    def _turn(self, state: Tensor) -> Tensor:
        return state.transpose(-1, -2) if self.turned else state

    def read(self, rows: Tensor, has_past: Tensor) -> dict[int, Tensor]:
        """A row without a past starts from zeros, whatever an earlier text left in it."""
        held = {number: _rows_of(getattr(self, f"state{number}"), rows) for number in self.numbers}
        return {n: self._turn(torch.where(has_past.view(-1, *[1] * (x.dim() - 1)), x, 0)) for n, x in held.items()}

    def write(self, number: int, state: Tensor, rows: Tensor) -> None:
        buffer = getattr(self, f"state{number}")
        state = self._turn(state).to(buffer.dtype)
        if len(buffer) == 1:
            buffer.copy_(state)
        else:
            buffer.index_copy_(0, rows, state)

    def reorder(self, sources: Tensor) -> None:
        for buffer in self.buffers():
            buffer.index_copy_(0, torch.arange(sources.shape[0]), buffer.index_select(0, sources))


class LayerStates(torch.nn.Module):
    """The two kinds of state that transformers gives a layer without attention."""

    def __init__(self, samples: States, rows: int, turns_recurrent: bool) -> None:
        super().__init__()
        self.convolution = StateStore(samples.convolution, rows, turned=True)
        self.recurrent = StateStore(samples.recurrent, rows, turns_recurrent)


@dataclass(frozen=True)
class KeyView:
    """How the attention layers of one kind see their stores during a call."""

    written: Tensor  # the slot of each new token
    shown: Tensor | None  # the slots that the model is given, in order; None for all, as they lie
    mask_offset: int  # where the first of them stands in the attention mask
    query_offset: Any  # and where the first new token does
    is_sliding: bool = False


class AttentionLayer(cache_utils.CacheLayerMixin):
    """Some rows of a key store, during one call."""

    is_compileable = True

    def __init__(self, store: KeyStore, rows: Tensor, start: Tensor, view: KeyView) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.store, self.rows, self.start, self.view = store, rows, start, view
        self.is_initialized, self.is_sliding = True, view.is_sliding

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """The store is allocated already."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Pair:
        self.store.write((key_states, value_states), self.rows, self.view.written)
        self.keys, self.values = self.store.read(self.rows, self.view.shown)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.store.slots, self.view.mask_offset

    def get_seq_length(self) -> Tensor:
        return self.start

    def get_max_length(self) -> int:
        return self.store.slots


class StateLayer(cache_utils.LinearAttentionCacheLayerMixin):
    """Some rows of a layer's states, during one call."""

    is_compileable = True

    def __init__(self, states: LayerStates, rows: Tensor, has_past: Tensor) -> None:
        numbers = (*states.convolution.numbers, *states.recurrent.numbers)
        cache_utils.LinearAttentionCacheLayerMixin.__init__(self, max(numbers) + 1)
        self.states, self.rows = states, rows
        self.conv_states |= states.convolution.read(rows, has_past)
        self.recurrent_states |= states.recurrent.read(rows, has_past)
        self.has_previous_state = dict.fromkeys(range(self.number_of_states), True)
        self.record_past = True  # Otherwise a single token changes the convolution's state without telling us.

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """The stores are allocated already."""

    def update_conv_state(self, conv_states: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        past = self.conv_states[state_idx]
        joined = torch.cat([past, conv_states], -1)
        self.states.convolution.write(state_idx, joined[..., -past.shape[-1] :], self.rows)
        return joined

    def update_recurrent_state(self, recurrent_states: Tensor, state_idx: int = 0, **kwargs: Any) -> Tensor:
        self.states.recurrent.write(state_idx, recurrent_states, self.rows)
        return recurrent_states


class HybridLayer(AttentionLayer, StateLayer):
    """A layer that has both attention and states."""

    def __init__(self, attention: AttentionLayer, state: StateLayer) -> None:
        self.__dict__.update(state.__dict__ | attention.__dict__)


class StepCache(cache_utils.Cache):
    """The layers of one call, which writes from the column `start`."""

    def __init__(self, layers: list[Any], start: Tensor) -> None:
        super().__init__(layers)
        self.start = start

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.start

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """As in `get_mask_sizes`, a layer without attention stands for the first that has it."""
        layers = (*self.layers[layer_idx : layer_idx + 1], *self.layers)
        return next((each.view.query_offset for each in layers if isinstance(each, AttentionLayer)), self.start)


def filled_cache(pairs: dict[int, Pair]) -> Any:
    """An ordinary cache of these keys and values. A layer that the survey found empty stays so."""
    layers = [cache_utils.DynamicLayer() for _ in range(max(pairs) + 1)]
    for index, pair in pairs.items():
        layers[index].keys, layers[index].values, layers[index].is_initialized = *pair, True
    return cache_utils.Cache(layers)
