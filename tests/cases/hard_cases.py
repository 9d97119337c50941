"""Small models that are easy to compile wrongly. Eager PyTorch is the reference.

CASES maps a name to a function without arguments. The function returns a dict:

    model           an nn.Module in eval mode
    args            a tuple of tensors
    dynamic_shapes  optional, a torch.export specification for args
    slack           optional, an absolute difference that is still right
    more_args       optional, further argument tuples: other shapes, other
                    values, or later calls (in order) of a model with state

Some models change their buffers or their arguments, so build a fresh case for
each side of a comparison.
"""

import torch

nn = torch.nn
F = torch.nn.functional
Dim = torch.export.Dim

NAN = float("nan")
INF = float("inf")

CASES = {}


def case(fn):
    CASES[fn.__name__] = fn
    return fn


def _spec(model, *args, **extra):
    return {"model": model.eval(), "args": args, **extra}


def _u8(values):
    return torch.tensor(values, dtype=torch.uint8)


@case
def uint8_widens_without_sign():
    """A uint8 above 127 stays positive when it is promoted to a wider integer or a float."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, byte, wide, real):
            return wide - byte, byte + wide, real + byte, byte * real, byte.to(torch.int64)

    wide = torch.tensor([5, -9, 1000, 0, -300, 77], dtype=torch.int32)
    return _spec(Model(), _u8([0, 127, 128, 131, 222, 255]), wide, torch.randn(6))


@case
def uint8_compares_after_wraparound():
    """uint8 negation and subtraction wrap modulo 256, and the wrapped value compares as unsigned."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, a, b):
            return -a > b, (a - b) >= 100, a < b, a > 150

    return _spec(Model(), _u8([3, 0, 140, 255, 90, 17]), _u8([20, 9, 100, 1, 210, 18]))


@case
def uint8_min_max_reductions():
    """Minimum, maximum and their positions use unsigned order and see only real elements."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, x):
            return x.amin(1), x.amax(1), x.argmin(1), x.argmax(1), x.min(), x.max()

    # Distinct, never zero, on both sides of 128, in rows of an odd length.
    x = (torch.randperm(250)[:111] + 4).to(torch.uint8).reshape(3, 37)
    return _spec(Model(), x)


@case
def uint8_padded_max_pool():
    """Max pooling of uint8 picks the largest unsigned value, and the padding never wins."""
    torch.manual_seed(0)
    x = torch.randint(0, 256, (1, 2, 7, 6), dtype=torch.uint8)
    x[0, 0, :2, :2] = _u8([[1, 2], [3, 4]])
    x[0, 1, :2, :2] = _u8([[130, 140], [150, 160]])
    return _spec(nn.MaxPool2d(3, stride=2, padding=1), x)


@case
def uint16_true_divide():
    """Dividing uint16 gives float32, and values above 32767 stay positive."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, depth, unit):
            return depth / unit, depth.to(torch.int32)

    depth = torch.tensor([0, 9, 32767, 32768, 51234, 65535], dtype=torch.uint16)
    return _spec(Model(), depth, torch.tensor(1000))


@case
def uint32_input_and_output():
    """uint32 values with the top bit set keep their magnitude through casts in both directions."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, x):
            wide = x.to(torch.int64)
            return wide, x.to(torch.float32), (wide ^ 5).to(torch.uint32)

    return _spec(Model(), torch.tensor([0, 11, 2**31 - 1, 2**31, 2**32 - 1], dtype=torch.uint32))


@case
def matmul_over_empty_inner_dim():
    """A product over an inner dimension of length zero is a full matrix of zeros."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, a, b, bias):
            return a @ b, torch.addmm(bias, a, b)

    return _spec(Model(), torch.empty(3, 0), torch.empty(0, 5), torch.randn(5))


@case
def empty_slice_as_output():
    """A slice that selects nothing is a valid output with a zero in its shape, and sums to zero."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, x):
            nothing = x[:, 4:2]
            return nothing + 1, nothing.sum(1), x[-50:50, 1::4] * 1

    return _spec(Model(), torch.randn(3, 6))


@case
def zero_dim_operand_keeps_narrow_dtype():
    """A 0-d tensor does not widen a tensor of its own category, but does lift integers to floats."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, half, small, gain, step):
            return half * gain, small + step, small * gain

    half = torch.tensor([1.5, -2.25, 640.0], dtype=torch.float16)
    small = torch.tensor([120, -7, 3], dtype=torch.int8)
    return _spec(Model(), half, small, torch.tensor(0.375), torch.tensor(20))


@case
def bool_max_and_min():
    """True is greater than False in maximum and minimum reductions over bool."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, flags):
            top, top_at = flags.max(dim=1)
            low, low_at = flags.min(dim=1)
            return top, top_at, low, low_at, flags.max(), flags.min()

    flags = torch.tensor([[0, 0, 1, 0], [1, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]]).bool()
    return _spec(Model(), flags)


@case
def index_put_broadcasts_value():
    """One value is broadcast to every position that the index tensors name."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, x, rows, cols, value):
            return x.index_put((rows, cols), value), x.index_put((rows[:, None], cols), value)

    rows, cols = torch.tensor([3, 0, 1]), torch.tensor([2, 4, 0])
    return _spec(Model(), torch.randn(4, 5), rows, cols, torch.tensor([8.5]))


@case
def negative_tensor_indices_wrap():
    """Negative entries of an index tensor count from the end of the dimension."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, x, picks):
            return x[:, picks], x[picks, :, picks]

    return _spec(Model(), torch.randn(4, 5, 6), torch.tensor([-1, 2, -4]))


@case
def scatter_reduce_excludes_self():
    """With include_self=False, written slots forget their old value and the others keep it."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, base, target, messages):
            index = target[:, None].expand_as(messages)
            return tuple(
                base.scatter_reduce(0, index, messages, how, include_self=False) for how in ("amax", "mean", "sum")
            )

    target = torch.tensor([2, 0, 2, 2, 0, 3])
    return _spec(Model(), torch.rand(5, 3) + 9, target, -torch.rand(6, 3) - 1)


@case
def avg_pool_ceil_mode_divisor():
    """The divisor may count explicit padding, but never the overhang that ceil_mode adds."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, x):
            return tuple(
                F.avg_pool2d(x, (3, 4), (2, 3), (1, 1), ceil_mode=True, count_include_pad=counted)
                for counted in (True, False)
            )

    return _spec(Model(), torch.rand(1, 2, 6, 9) + 1)


@case
def grouped_transposed_conv():
    """Each group of a transposed convolution maps its own inputs to its own outputs."""
    torch.manual_seed(0)
    conv = nn.ConvTranspose2d(6, 9, (3, 2), stride=2, padding=(1, 0), output_padding=(1, 0), groups=3)
    return _spec(conv, torch.randn(2, 6, 4, 5))


@case
def transposed_conv_padding_crops():
    """Padding beyond the kernel's reach crops a transposed convolution, separately in each axis."""
    torch.manual_seed(0)
    conv = nn.ConvTranspose2d(2, 3, (2, 4), stride=(3, 2), padding=(4, 1))
    return _spec(conv, torch.randn(1, 2, 6, 5))


@case
def conv3d_same_padding_even_kernel():
    """With padding="same" and an even kernel, the extra padding goes at the end of the axis."""
    torch.manual_seed(0)
    return _spec(nn.Conv3d(2, 3, (2, 3, 4), padding="same"), torch.randn(1, 2, 4, 5, 6))


@case
def half_norms_with_large_variance():
    """float16 norms gather statistics in float32, so a variance above 65504 is harmless."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LayerNorm(48)
            self.group = nn.GroupNorm(2, 4)

        def forward(self, x):
            return self.layer(x), self.group(x)

    return _spec(Model().half(), (torch.randn(2, 4, 48) * 700).half())


@case
def stacked_gru_with_initial_state():
    """A stacked GRU starts from the given state and returns the last state of every layer."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 6, num_layers=2)

        def forward(self, x, state):
            return self.gru(x, state)

    return _spec(Model(), torch.randn(5, 3, 4), torch.randn(2, 3, 6))


@case
def attention_fully_masked_row():
    """A query whose keys are all masked gives zeros, not NaN, for bool and additive masks."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, q, k, v, allowed, bias):
            return (
                F.scaled_dot_product_attention(q, k, v, attn_mask=allowed),
                F.scaled_dot_product_attention(q, k, v, attn_mask=bias),
            )

    allowed = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]]).bool()
    bias = torch.randn(3, 5).masked_fill(~allowed, -INF)
    q, k, v = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    return _spec(Model(), q, k, v, allowed, bias)


@case
def bilinear_resize_to_one_pixel():
    """An output axis of length one samples the centre, or the first pixel with align_corners."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, x):
            return (
                F.interpolate(x, size=(1, 1), mode="bilinear", align_corners=False),
                F.interpolate(x, size=(1, 4), mode="bilinear", align_corners=True),
            )

    return _spec(Model(), torch.randn(1, 3, 6, 5))


@case
def grid_sample_outside_the_image():
    """Points outside the image read zeros, the border or a reflection, as padding_mode says."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, image, grid):
            return tuple(
                F.grid_sample(image, grid, padding_mode=mode, align_corners=False)
                for mode in ("zeros", "border", "reflection")
            )

    return _spec(Model(), torch.rand(1, 2, 5, 7) + 1, torch.rand(1, 4, 6, 2) * 4 - 2)


@case
def topk_of_long_rows():
    """topk returns each of the extreme elements once, in order, with its position."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, x):
            high, high_at = x.topk(9, dim=1)
            low, low_at = x.topk(4, dim=1, largest=False)
            return high, high_at, low, low_at

    return _spec(Model(), (torch.randperm(600).reshape(2, 300) - 450) / 8)


@case
def integer_cumsum_widens_to_int64():
    """A running sum of bool or narrow integers is kept in int64 and does not wrap."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, big, byte):
            return big.cumsum(0), byte.cumsum(0), (byte > 100).cumsum(0)

    big = torch.tensor([2_000_000_000, 1_900_000_000, -5, 1_500_000_000], dtype=torch.int32)
    return _spec(Model(), big, _u8([250, 180, 7, 129]))


@case
def index_copy_updates_argument():
    """index_copy_ changes the named rows of the caller's tensor and leaves the rest alone."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, table, where, rows):
            table.index_copy_(0, where, rows)
            return table.sum(1)

    return _spec(Model(), torch.randn(6, 4), torch.tensor([4, 1]), torch.randn(2, 4))


@case
def copy_precedes_argument_mutation():
    """A copy holds the values from before a later in-place change of its source."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, previous, current):
            snapshot = current.clone()
            previous.copy_(current)
            current.mul_(-3)
            return snapshot, previous + current

    return _spec(Model(), torch.randn(3, 4), torch.randn(3, 4))


@case
def reflect_pad_dynamic_image():
    """Reflection padding mirrors around the edge pixel for every height and width."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, image):
            return F.pad(image, (3, 1, 2, 3), mode="reflect")

    return _spec(
        Model(),
        torch.randn(1, 2, 6, 8),
        dynamic_shapes=({2: Dim("height", min=5, max=64), 3: Dim("width", min=5, max=64)},),
        more_args=[(torch.randn(1, 2, 11, 5),), (torch.randn(1, 2, 5, 13),)],
    )


@case
def bool_mask_selects_varying_count():
    """A bool mask selects elements in row-major order, and may select all of them or none."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, x):
            hits = x > 0
            return x[hits], hits.nonzero()

    return _spec(
        Model(),
        torch.randn(3, 5),
        more_args=[(torch.rand(3, 5) + 1,), (-torch.rand(3, 5) - 1,)],
    )


@case
def while_loop_trip_count_from_data():
    """torch.while_loop runs as often as the data demand, which may be not at all."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, x):
            return torch.while_loop(
                lambda turns, t: t.abs().amax() > 1,
                lambda turns, t: (turns + 1, t * 0.5),
                (torch.zeros((), dtype=torch.int64), x),
            )

    return _spec(
        Model(),
        torch.tensor([3.0, -21.0, 0.5]),
        more_args=[(torch.tensor([0.25, -0.5, 0.75]),), (torch.tensor([300.0, 1.0, -2.0]),)],
    )


@case
def fft_filter_with_padding_and_norm():
    """rfft pads to n, spectra multiply as complex numbers, and irfft applies the requested norm."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, signal, taps):
            spectrum = torch.fft.rfft(signal, n=24) * torch.fft.rfft(taps, n=24, norm="ortho")
            return torch.fft.irfft(spectrum, n=24, norm="forward"), torch.view_as_real(spectrum)

    return _spec(Model(), torch.randn(2, 13), torch.randn(5))


@case
def clamp_and_maximum_keep_nan():
    """NaN passes through clamp and relu, and through maximum and minimum from either side."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, a, b):
            return a.clamp(-1, 1), a.clamp(min=b), a.relu(), torch.maximum(a, b), torch.minimum(a, b)

    a = torch.tensor([NAN, 2.0, NAN, -INF, INF, -0.5])
    b = torch.tensor([1.0, NAN, NAN, 0.0, 3.0, -4.0])
    return _spec(Model(), a, b)


@case
def logaddexp_extreme_operands():
    """logaddexp neither overflows nor underflows, and two equal infinities give that infinity."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def forward(self, a, b):
            return torch.logaddexp(a, b), torch.logaddexp2(a, b)

    a = torch.tensor([250.0, -400.0, 0.3, -INF, INF, -INF])
    b = torch.tensor([249.0, -401.5, -1.2, -INF, INF, 6.0])
    return _spec(Model(), a, b)
