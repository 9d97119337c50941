"""Real models, built as their libraries' docs say, with inputs for them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch.export import Dim

from conformance import quantizing


@dataclass
class Subject:
    model: torch.nn.Module
    calls: list[dict[str, Any]]  # keyword arguments; the first call is the export's example
    dynamic_shapes: dict[str, Any] | None = None
    float_model: torch.nn.Module | None = None  # what a quantized model was made from


@dataclass
class Entry:
    weights: str
    build: Callable[[], Subject] = field(repr=False)


ZOO: dict[str, Entry] = {}


def _images(name: str, size: int, batch: int = 1) -> dict[str, Any]:
    return {name: torch.randn(batch, 3, size, size)}


def _text(batch: int = 2, length: int = 17) -> dict[str, Any]:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length - length // 3 :] = 0
    return {"input_ids": torch.randint(5, 100, (batch, length)), "attention_mask": mask}


def _with_decoder(inputs: dict[str, Any]) -> dict[str, Any]:
    return {**inputs, "decoder_input_ids": torch.randint(5, 100, (len(next(iter(inputs.values()))), 5))}


def randomized(model: torch.nn.Module, inputs: dict[str, Any]) -> torch.nn.Module:
    """Initializers set many parameters to 0 or 1, which would hide whole branches from the comparison."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.numel() and parameter.min() == parameter.max():
                parameter += 0.1 * torch.randn_like(parameter)
        model.eval()
        for module in model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.train().momentum = 1.0
        if any(module.training for module in model.modules()):
            model(**{name: torch.cat([x, *(torch.randn_like(x) for _ in range(3))]) for name, x in inputs.items()})
    return model.eval()


def _pretrained(name: str, cls: str, *calls: Callable[[], dict[str, Any]], dynamic_shapes: Any = None) -> None:
    def build() -> Subject:
        return Subject(getattr(transformers, cls).from_pretrained(name), [call() for call in calls], dynamic_shapes)

    ZOO[name] = Entry("pretrained", build)


def _random(library: str, name: str, create: Callable[[], Any], inputs: Callable[[], dict[str, Any]]) -> None:
    ZOO[f"{library}/{name}"] = Entry("random", lambda: Subject(randomized(create(), inputs()), [inputs()]))


def _small_transformer(kind: str, cls: str, settings: dict[str, Any]) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, cls).from_config(config)


_pixels = functools.partial(_images, "pixel_values", 224)
_text_sizes = {0: Dim("batch", max=64), 1: Dim("length", max=512)}

ZOO["timm/resnet50.a1_in1k"] = Entry(
    "pretrained",
    lambda: Subject(timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), [_images("x", 224)]),
)
_pretrained("google/vit-base-patch16-224", "AutoModelForImageClassification", _pixels)
_pretrained("facebook/dinov2-small", "AutoModel", _pixels)
_pretrained("facebook/detr-resnet-50", "AutoModelForObjectDetection", lambda: _images("pixel_values", 320))
_pretrained("google-bert/bert-base-uncased", "AutoModel", lambda: _text(1, 128))
_pretrained(
    "sentence-transformers/all-MiniLM-L6-v2",
    "AutoModel",
    *(functools.partial(_text, *sizes) for sizes in [(2, 17), (1, 128), (5, 3), (1, 1)]),
    dynamic_shapes={"input_ids": _text_sizes, "attention_mask": _text_sizes},
)
_pretrained("distilbert/distilgpt2", "AutoModelForCausalLM", _text)
_pretrained("google-t5/t5-small", "AutoModelForSeq2SeqLM", lambda: _with_decoder(_text()))
_pretrained(
    "openai/whisper-tiny",
    "AutoModelForSpeechSeq2Seq",
    lambda: _with_decoder({"input_features": torch.randn(1, 80, 3000)}),
)

for (
    _name
) in """mobilenet_v2 mobilenet_v3_small squeezenet1_1 shufflenet_v2_x0_5 densenet121 googlenet mnasnet0_5 alexnet
        regnet_y_400mf swin_t""".split():
    _random(
        "torchvision",
        _name,
        functools.partial(torchvision.models.get_model, _name),
        functools.partial(_images, "x", 224),
    )
_random(
    "torchvision",
    "lraspp_mobilenet_v3_large",
    lambda: torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
    lambda: _images("input", 160),
)
_random("torchvision", "r2plus1d_18", torchvision.models.video.r2plus1d_18, lambda: {"x": torch.randn(1, 3, 4, 56, 56)})

for (
    _name
) in """tf_efficientnet_b0 convnextv2_atto deit_tiny_patch16_224 mobilevit_xxs levit_128s poolformer_s12 nf_regnet_b0
        resmlp_12_224 xcit_nano_12_p16_224 ghostnet_050 edgenext_xx_small pvt_v2_b0 resnest14d coatnet_nano_rw_224
        eva02_tiny_patch14_224""".split():
    _random("timm", _name, functools.partial(timm.create_model, _name), functools.partial(_images, "x", 224))

_ENCODER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {**_ENCODER, "vocab_size": 128, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 16}
_BART = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "vocab_size": 128}
for _kind, _cls, _settings, _inputs in [
    ("roberta", "AutoModelForMaskedLM", _TEXT, _text),
    ("albert", "AutoModel", _TEXT, _text),
    ("deberta-v2", "AutoModel", {**_TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, _text),
    ("mpnet", "AutoModel", _TEXT, _text),
    ("modernbert", "AutoModel", _TEXT, _text),
    ("llama", "AutoModelForCausalLM", _DECODER, _text),
    ("qwen3", "AutoModelForCausalLM", _DECODER, _text),
    ("gemma2", "AutoModelForCausalLM", {**_DECODER, "sliding_window": 8}, _text),
    ("mixtral", "AutoModelForCausalLM", {**_DECODER, "num_local_experts": 4}, _text),
    ("gpt_neox", "AutoModelForCausalLM", _TEXT, _text),
    ("bloom", "AutoModelForCausalLM", {"hidden_size": 64, "n_layer": 2, "n_head": 4, "vocab_size": 128}, _text),
    ("mamba", "AutoModelForCausalLM", {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 128}, _text),
    ("bart", "AutoModelForSeq2SeqLM", _BART, lambda: _with_decoder(_text())),
    ("wav2vec2", "AutoModelForCTC", _ENCODER, lambda: {"input_values": torch.randn(1, 8000)}),
    ("segformer", "AutoModelForSemanticSegmentation", {}, lambda: _images("pixel_values", 128)),
    ("clip", "AutoModel", {"text_config": _TEXT, "vision_config": _ENCODER}, lambda: {**_text(), **_pixels()}),
]:
    _random("transformers", _kind, functools.partial(_small_transformer, _kind, _cls, _settings), _inputs)


def _quantized(name: str, reference: bool) -> Subject:
    model = timm.create_model(name)
    inputs = _images("x", model.default_cfg["input_size"][-1])
    model = randomized(model, inputs)
    quantizer = quantizing.xnnpack_quantizer(is_per_channel=True)
    converted = quantizing.converted(model, (inputs["x"],), quantizer, reference=reference)
    return Subject(converted, [inputs], float_model=model)


for _name in "resnet50_clip beit_base_patch16_224 caformer_b36 deit3_base_patch16_384 vit_base_patch14_dinov2".split():
    for _form in ("int8", "int8-reference"):
        ZOO[f"{_form}/{_name}"] = Entry("random", functools.partial(_quantized, _name, _form != "int8"))
