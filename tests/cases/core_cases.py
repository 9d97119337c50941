"""The models this compiler exists for. Same format as hard_cases.py; eager PyTorch is the reference."""

import torch
from torch import nn

CASES = {}


def case(fn):
    CASES[fn.__name__] = fn
    return fn


def _with_statistics(model, x):
    """Gives the batch norms running statistics that differ from their defaults."""
    with torch.no_grad():
        for _ in range(3):
            model.train()(2 * torch.randn_like(x) + 1)
    return model.eval()


@case
def batch_norm_alone_in_eval():
    """Its decomposition can create a uint8 tensor of zero elements."""
    torch.manual_seed(0)
    x = torch.randn(20, 100, 35, 45)
    return {"model": _with_statistics(nn.BatchNorm2d(100), x), "args": (x,)}


@case
def conv_batch_norm_adaptive_max_pool():
    """One input channel, an odd batch and width, and uneven pooling windows."""
    torch.manual_seed(0)
    x = torch.randn(63, 1, 48, 15)
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveMaxPool2d((24, 7)))
    return {"model": _with_statistics(model, x), "args": (x,)}


@case
def empty_unsigned_tensors():
    """Tensors of zero elements keep their unsigned dtype as inputs, intermediates and outputs."""

    class Model(nn.Module):
        def forward(self, none, some):
            made = torch.empty(0, dtype=torch.uint8)
            return made, none + 1, torch.cat([none, some]) // 3, none.sum(), some[:0].float()

    some = torch.tensor([3, 128, 255], dtype=torch.uint8)
    return {"model": Model(), "args": (some[:0].clone(), some)}


@case
def narrow_tensor_minus_wide_scalar_tensor():
    """int32 minus a 0-d int64 is int32; minus a 1-d int64 it is int64."""

    class Model(nn.Module):
        def forward(self, q, zero_point, zero_points):
            return q - zero_point, q - zero_points

    q = torch.tensor([[-128, 0, 127], [5, 6, 7]], dtype=torch.int32)
    return {"model": Model(), "args": (q, torch.tensor(3), torch.tensor([1, -2, 2**33]))}


@case
def channel_slice_conv_concat():
    """Convolves the first half of the channels and passes the rest through, at any image size."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
            self.half_conv = nn.Sequential(nn.Conv2d(8, 8, 5, padding=2), nn.Conv2d(8, 8, 3, padding=1))

        def forward(self, x):
            x = self.depthwise(x)
            return torch.cat([self.half_conv(x[:, :8]), x[:, 8:]], dim=1)

    dynamic = torch.export.Dim.DYNAMIC
    return {
        "model": Model().eval(),
        "args": (torch.randn(1, 16, 210, 348),),
        "dynamic_shapes": ({2: dynamic, 3: dynamic},),
        "more_args": [(torch.randn(1, 16, 33, 17),)],
    }


@case
def batch_norm_in_training_mode():
    """Each call updates the running statistics, and the next call sees them."""
    torch.manual_seed(0)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(3)

        def forward(self, x):
            y = self.norm(x)
            return (
                y,
                self.norm.running_mean.clone(),
                self.norm.running_var.clone(),
                self.norm.num_batches_tracked.clone(),
            )

    batches = [(torch.randn(2, 3, 24, 24) + shift,) for shift in range(3)]
    return {"model": Model().train(), "args": batches[0], "more_args": batches[1:]}


@case
def resnet18_as_constructed():
    """A freshly built model is in training mode, and people export it that way."""
    import torchvision

    torch.manual_seed(0)
    return {"model": torchvision.models.resnet18(), "args": (torch.randn(1, 3, 224, 224),), "slack": 1e-3}
