"""The models that are raced. Their weights are random and seeded: speed does not depend on the values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass
class Workload:
    model: Any
    inputs: tuple[Any, ...]
    free_axes: tuple[int, ...] = (0,)  # of the first input, for the dynamic export


def _first_result(model: Any) -> Any:
    import torch

    class FirstResult(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x)[0]

    return FirstResult().eval()


def _with_statistics(model: Any, x: Any) -> Any:
    """Untrained batch norms let activations shrink to denormals, which would slow some engines and hide errors."""
    import torch

    norms = [module for module in model.modules() if isinstance(module, torch.nn.modules.batchnorm._BatchNorm)]
    model.eval()
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        with torch.no_grad():
            model(torch.randn(4, *x.shape[1:]))
    return model.eval()


def _torchvision(name: str, batch: int = 1, size: tuple[int, int] = (224, 224)) -> Workload:
    import torch
    import torchvision

    x = torch.randn(batch, 3, *size)
    return Workload(_with_statistics(torchvision.models.get_model(name), x), (x,))


def _timm(name: str, batch: int = 1, size: int = 224) -> Workload:
    import timm
    import torch

    x = torch.randn(batch, 3, size, size)
    return Workload(_with_statistics(timm.create_model(name), x), (x,))


def _transformer(class_name: str, **settings: Any) -> Any:
    import transformers

    cls = getattr(transformers, class_name)
    return cls(cls.config_class(**settings))


def _text(class_name: str, length: int, batch: int = 1, **settings: Any) -> Workload:
    import torch

    model = _first_result(_transformer(class_name, use_cache=False, **settings))
    return Workload(model, (torch.randint(5, 1000, (batch, length)),), free_axes=(0, 1))


def _vit() -> Workload:
    import torch

    return Workload(
        _first_result(_transformer("ViTForImageClassification", num_labels=1000)), (torch.randn(1, 3, 224, 224),)
    )


def _whisper_encoder() -> Workload:
    import torch

    return Workload(_first_result(_transformer("WhisperModel").encoder), (torch.randn(1, 80, 3000),))


def _wav2vec2() -> Workload:
    import torch

    return Workload(_first_result(_transformer("Wav2Vec2Model", num_hidden_layers=6)), (torch.randn(1, 24000),))


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_SMALL_LLAMA = {
    "vocab_size": 8000,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}

MAIN: dict[str, Callable[[], Workload]] = {
    "resnet18": partial(_torchvision, "resnet18"),
    "resnet50": partial(_torchvision, "resnet50"),
    "mobilenet_v2": partial(_torchvision, "mobilenet_v2"),
    "minilm": partial(_text, "BertModel", 128, **_MINILM),
    "bert": partial(_text, "BertModel", 128),
    "vit": _vit,
    "distilgpt2": partial(_text, "GPT2LMHeadModel", 64, n_layer=6),
}

# Other families, sizes and batches, kept out of tuning.
HELD_OUT: dict[str, Callable[[], Workload]] = {
    "resnet34_3x197x251": partial(_torchvision, "resnet34", 3, (197, 251)),
    "efficientnet_b0": partial(_torchvision, "efficientnet_b0"),
    "regnet_y_800mf": partial(_torchvision, "regnet_y_800mf"),
    "densenet121": partial(_torchvision, "densenet121"),
    "mobilenet_v3_8x160": partial(_torchvision, "mobilenet_v3_large", 8, (160, 160)),
    "convnext_tiny": partial(_timm, "convnext_tiny"),
    "deit_small_3": partial(_timm, "deit_small_patch16_224", 3),
    "mobilevit_s": partial(_timm, "mobilevit_s", 1, 256),
    "distilbert_8x37": partial(_text, "DistilBertModel", 37, 8),
    "llama_77": partial(_text, "LlamaForCausalLM", 77, **_SMALL_LLAMA),
    "whisper_encoder": _whisper_encoder,
    "wav2vec2": _wav2vec2,
}

WORKLOADS = {**MAIN, **HELD_OUT}


def build(name: str) -> Workload:
    import torch

    torch.manual_seed(0)
    return WORKLOADS[name]()
