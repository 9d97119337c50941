"""Fourier transforms, against eager."""

import pytest
import torch
from torch import fft
from torch.export import Dim

from tests.support import assert_matches_eager
from torchkiln import aot


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lengths_with_each_kind_of_factor(dtype):
    def transforms(x):
        return [fft.fft(x, n, norm="ortho") for n in (1, 2, 105, 128, 97)], fft.irfft(fft.rfft(x[0], 400), 45)

    assert_matches_eager(transforms, torch.randn(11, 100, dtype=dtype))


def test_several_axes_and_spectrograms():
    def transforms(z, sound):
        spectrogram = torch.stft(sound, 32, 8, window=torch.hann_window(32), return_complex=True)
        return fft.ifftn(z), fft.irfft2(z, (4, 9)), fft.rfft2(z.real, dim=(2, 0)), fft.hfft(z, dim=1), spectrogram

    assert_matches_eager(transforms, torch.randn(3, 4, 6, dtype=torch.complex64), torch.randn(200), portable=True)


def test_many_real_lines_go_at_half_the_length():
    def transforms(sound):
        spectrogram = torch.stft(sound, 120, 40, window=torch.hann_window(120), return_complex=True, normalized=True)
        return spectrogram, fft.rfft(sound[0, :1400].view(35, 40), 2048, norm="ortho")

    spoiled = torch.randn(3, 1777)
    spoiled[1, 900] = torch.nan
    shapes = ({0: Dim("batch"), 1: Dim.DYNAMIC},)
    run = assert_matches_eager(transforms, torch.randn(2, 1500), dynamic_shapes=shapes)
    torch.testing.assert_close(run(spoiled)[0].abs(), transforms(spoiled)[0].abs(), equal_nan=True)


def test_a_dynamic_length():
    more = [(torch.randn(2, length),) for length in (3, 64, 1001)]
    assert_matches_eager(
        lambda x: fft.fft(x, norm="ortho"), torch.randn(2, 10), dynamic_shapes=({1: Dim.DYNAMIC},), more_args=more
    )


def test_the_code_does_not_grow_with_the_length(tmp_path):
    def lines_of_code(length):
        aot.export(lambda x: (fft.rfft(x), x.sort()), torch.randn(length)).save_mlir(tmp_path / "model.mlir")
        return (tmp_path / "model.mlir").read_text().count("\n")

    assert lines_of_code(4**9) < 1.2 * lines_of_code(4**4)
