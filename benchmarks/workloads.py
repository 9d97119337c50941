"""The models that are raced. Their weights are random and seeded: speed does not depend on the values."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any


@dataclass
class Workload:
    model: Any
    inputs: tuple[Any, ...]
    free_axes: tuple[int, ...] = (0,)  # of the first input, for the dynamic export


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

    model = _transformer(class_name, use_cache=False, **settings)
    return replace(_first_result(model, torch.randint(5, 1000, (batch, length))), free_axes=(0, 1))


def _vit() -> Workload:
    import torch

    return _first_result(_transformer("ViTForImageClassification", num_labels=1000), torch.randn(1, 3, 224, 224))


def _whisper_encoder() -> Workload:
    import torch

    return _first_result(_transformer("WhisperModel").encoder, torch.randn(1, 80, 3000))


def _wav2vec2() -> Workload:
    import torch

    return _first_result(_transformer("Wav2Vec2Model", num_hidden_layers=6), torch.randn(1, 24000))


def _around(model: Any, call: Callable[..., Any], *inputs: Any) -> Workload:
    """`call(model, *inputs)` gives the one tensor that is compared."""
    import torch

    class Called(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *given: torch.Tensor) -> torch.Tensor:
            return call(self.model, *given)

    return Workload(Called().eval(), inputs)


def _first_result(model: Any, x: Any) -> Workload:
    return _around(model, lambda model, x: model(x)[0], x)


def _diffusion_unet() -> Workload:
    import diffusers
    import torch

    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    sizes = {"block_out_channels": (64, 128), "layers_per_block": 1, "cross_attention_dim": 128}
    unet = diffusers.UNet2DConditionModel(32, attention_head_dim=2, **blocks, **sizes)
    inputs = torch.randn(2, 4, 32, 32), torch.tensor([500.0, 20.0]), torch.randn(2, 77, 128)
    return _around(unet, lambda model, *given: model(*given).sample, *inputs)


def _segmentation() -> Workload:
    import torch
    import torchvision

    x, model = (
        torch.randn(1, 3, 320, 320),
        torchvision.models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None),
    )
    return _around(_with_statistics(model, x), lambda model, image: model(image)["out"], x)


def _video() -> Workload:
    import torch
    import torchvision

    x = torch.randn(1, 3, 8, 56, 56)
    return Workload(_with_statistics(torchvision.models.get_model("r3d_18"), x), (x,))


def _vocoder() -> Workload:
    import torch

    model = _transformer(
        "SpeechT5HifiGan", upsample_initial_channel=128, normalize_before=False, initializer_range=0.05
    )
    return Workload(model.eval(), (torch.randn(1, 50, 80),))


def _bilstm() -> Workload:
    import torch

    return _first_result(torch.nn.LSTM(512, 512, 2, bidirectional=True), torch.randn(50, 4, 512))


def _mlp(*widths: int) -> Any:
    from torch import nn

    return nn.Sequential(*[each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())][:-1])


def _recommender() -> Workload:
    """Looks up 26 features, and scores their pairwise products."""
    import torch

    def score(model: Any, dense: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        table, bottom, top = model
        vectors = torch.cat([(own := bottom(dense))[:, None], table(features)], 1)
        return top(torch.cat([own, (vectors @ vectors.mT).flatten(1)], 1))

    parts = torch.nn.Embedding(200_000, 64), _mlp(13, 512, 256, 64), _mlp(64 + 27 * 27, 512, 256, 1)
    return _around(torch.nn.ModuleList(parts), score, torch.randn(256, 13), torch.randint(200_000, (256, 26)))


def _graph_network() -> Workload:
    import torch

    def propagate(layers: Any, nodes: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        for layer in layers:
            sent = layer(nodes)
            nodes = sent.scatter_add(0, edges[1, :, None].expand(-1, sent.shape[1]), sent[edges[0]]).relu()
        return nodes

    layers = torch.nn.ModuleList(torch.nn.Linear(128, 128) for _ in range(3))
    return _around(layers, propagate, torch.randn(5000, 128), torch.randint(5000, (2, 25000)))


def _padded(class_name: str, batch: int, length: int, shortest: int, **settings: Any) -> Workload:
    """A classifier on sequences whose lengths are spread evenly from `shortest` to `length`, in no order."""
    import torch

    lengths = torch.linspace(shortest, length, batch)[torch.randperm(batch)]
    mask = (torch.arange(length) < lengths[:, None]).long()
    model, tokens = _transformer(class_name, **settings), torch.randint(5, 1000, mask.shape) * mask
    return _around(model, lambda model, tokens, mask: model(tokens, attention_mask=mask).logits, tokens, mask)


def _image_decoder() -> Workload:
    import diffusers
    import torch

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    model = diffusers.AutoencoderKL(block_out_channels=(64, 128, 256), **blocks)
    return _around(model, lambda model, latents: model.decode(latents).sample, torch.randn(1, 4, 48, 48))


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
    "wav2vec2": _wav2vec2,
}

OTHER_KINDS: dict[str, Callable[[], Workload]] = {
    "diffusion_unet": _diffusion_unet,
    "lraspp_320": _segmentation,
    "r3d_18": _video,
    "hifigan": _vocoder,
    "bilstm_2x512": _bilstm,
    "recommender": _recommender,
    "graph_network": _graph_network,
}

# The sizes that services run. The last two are kept out of tuning.
SERVICES: dict[str, Callable[[], Workload]] = {
    "reranker_16x128_half": partial(_padded, "BertForSequenceClassification", 16, 128, 4, **_MINILM),
    "reranker_16x128_full": partial(_padded, "BertForSequenceClassification", 16, 128, 128, **_MINILM),
    "distilbert_8x192_half": partial(_padded, "DistilBertForSequenceClassification", 8, 192, 8),
    "llama_2048": partial(_text, "LlamaModel", 2048, **_SMALL_LLAMA | {"num_hidden_layers": 4}),
    "whisper_encoder": _whisper_encoder,
    "resnet18_16": partial(_torchvision, "resnet18", 16),
    "mobilenet_v3_640": partial(_torchvision, "mobilenet_v3_large", 1, (640, 640)),
    "image_decoder": _image_decoder,
    "roberta_6x320_half": partial(_padded, "RobertaForSequenceClassification", 6, 320, 10, num_hidden_layers=4),
    "mnasnet_12": partial(_torchvision, "mnasnet1_0", 12),
}

_SMOLLM2 = _SMALL_LLAMA | {"vocab_size": 49152, "num_hidden_layers": 30, "tie_word_embeddings": True}
_FOR_BUILD_TIMES = {
    "swin_t": partial(_torchvision, "swin_t"),
    "smollm2_135m": partial(_text, "LlamaForCausalLM", 64, **_SMOLLM2),
}

WORKLOADS = {**MAIN, **HELD_OUT, **OTHER_KINDS, **SERVICES, **_FOR_BUILD_TIMES}


def build(name: str) -> Workload:
    import torch

    torch.manual_seed(0)
    return WORKLOADS[name]()
