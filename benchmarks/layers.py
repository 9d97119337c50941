"""Single layers that networks hide, against eager's libraries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import torchkiln
from benchmarks import report
from benchmarks.turns import median_milliseconds
from torchkiln import aot
from torchkiln.common.progress import step

Layer = tuple[Callable[[], Any], *tuple[tuple[int, ...], ...]]  # what makes it, and its arguments' shapes


def _function(function: Callable[..., Any]) -> Callable[[], Any]:
    return lambda: function


_PRODUCT = _function(lambda a, b: a @ b)


def _spectrogram() -> Callable[[torch.Tensor], torch.Tensor]:
    window = torch.hann_window(400)
    return lambda x: torch.stft(x, 400, 160, window=window, return_complex=True).abs()


LAYERS: dict[str, Layer] = {
    "lstm_256_batch_1": (partial(nn.LSTM, 256, 256), (100, 1, 256)),
    "lstm_256_batch_32": (partial(nn.LSTM, 256, 256), (50, 32, 256)),
    "lstm_512_batch_1": (partial(nn.LSTM, 512, 512), (50, 1, 512)),
    "bilstm_2x512_batch_4": (partial(nn.LSTM, 512, 512, 2, bidirectional=True), (50, 4, 512)),
    "gru_128_batch_8": (partial(nn.GRU, 128, 128), (100, 8, 128)),
    "conv_2_outputs_a_group": (partial(nn.Conv2d, 64, 128, 3, padding=1, groups=64), (1, 64, 56, 56)),
    "conv_4_by_4_groups": (partial(nn.Conv2d, 128, 128, 3, padding=1, groups=32), (1, 128, 56, 56)),
    "conv_2_inputs_a_group": (partial(nn.Conv2d, 128, 64, 3, padding=1, groups=64), (1, 128, 56, 56)),
    "matrix_by_vector": (_PRODUCT, (2048, 2048), (2048,)),
    "vector_by_matrix": (_PRODUCT, (1, 2048), (2048, 2048)),
    "group_norm": (partial(nn.GroupNorm, 32, 320), (1, 320, 64, 64)),
    "instance_norm": (partial(nn.InstanceNorm2d, 64, affine=True), (1, 64, 128, 128)),
    "cumsum_along_rows": (_function(lambda x: x.cumsum(1)), (512, 2048)),
    "cumsum_down_columns": (_function(lambda x: x.cumsum(0)), (512, 2048)),
    "stft": (_spectrogram, (1, 160000)),
    "max_pool_13": (partial(nn.MaxPool2d, 13, 1, 6), (1, 256, 20, 20)),
    "matmul_f64": (_PRODUCT, (512, 512), (512, 512)),
    "attention_512": (_function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v)), *[(1, 12, 512, 64)] * 3),
}


def measure(threads: int, rounds: int, names: Sequence[str]) -> str:
    torch.set_num_threads(threads)
    rows = []
    for name in names or LAYERS:
        torch.manual_seed(0)
        make, *shapes = LAYERS[name]
        layer, dtype = make(), torch.float64 if name.endswith("f64") else torch.float32
        layer = layer.eval() if isinstance(layer, nn.Module) else layer
        arguments = [torch.randn(shape, dtype=dtype) for shape in shapes]
        with step(name), torch.no_grad():
            run = torchkiln.load(aot.export(layer, *arguments).compile(), threads=threads)
            torch.testing.assert_close(run(*arguments), layer(*arguments), rtol=1e-3, atol=1e-3)
            eager, ours = median_milliseconds(
                {"eager": partial(layer, *arguments), "ours": partial(run, *arguments)}, rounds
            ).values()
        rows.append([name, f"{eager:.2f}", f"{ours:.2f}", f"{ours / eager:.2f}"])
    return f"{report.table(['Median ms', 'eager', 'torchkiln', 'ratio'], rows)}\n\n{report.machine(threads, ['torch'])}"
