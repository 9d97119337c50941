"""Tiny random members of the architectures in transformers' and timm's registries, in diffusers and in torchvision."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import diffusers
import timm
import torch
import torchvision
import transformers
from transformers.models.auto import modeling_auto as auto

_MOST_WEIGHTS = 6_000_000
_MOST_MODULES = 260
_VOCABULARY = 96
_SIDE = 64

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass
class Member:
    model: torch.nn.Module
    calls: list[Call]  # of different shapes
    generates: bool = False


class NotTiny(Exception):
    """The general recipe makes no small, working member of this architecture."""


def _each(value: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


_SMALL = {
    **_each(32, "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim embedding_dim word_embed_proj_dim"),
    **_each(
        32,
        "projection_dim encoder_hidden_dim pooler_hidden_size output_hidden_size codebook_dim",
    ),
    **_each(
        48, "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner d_inner dff mlp_dim"
    ),
    **_each(48, "ffn_hidden_size intermediate_size_mlp dense_intermediate_size"),
    **_each(
        16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank"
    ),
    **_each(1, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth"),
    **_each(1, "num_encoder_layers n_group topk_group num_residual_layers num_lstm_layers"),
    **_each(2, "num_attention_heads num_heads n_head n_heads num_key_value_heads encoder_attention_heads"),
    **_each(2, "decoder_attention_heads num_experts_per_tok num_conv_pos_embedding_groups num_quantizers"),
    **_each(16, "head_dim d_kv d_head kv_channels num_conv_pos_embeddings codebook_size"),
    **_each(8, "rotary_dim attention_window num_queries num_mel_bins"),
    **_each(4, "num_experts num_local_experts n_routed_experts num_filters"),
    **_each(_VOCABULARY, "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size"),
    **{"image_size": _SIDE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
}
# For settings that have a value for each stage.
_SMALL_STAGES: dict[str, Callable[[int], int]] = {
    **_each(lambda stage: 1, "depths"),
    **_each(lambda stage: 2, "num_heads num_attention_heads"),
    **_each(lambda stage: 16 << stage, "hidden_sizes embed_dims"),
    **_each(lambda stage: 16, "conv_dim neck_hidden_sizes"),
}
_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "encodec": {"target_bandwidths": [3.0], "upsampling_ratios": [8, 8]},
    "mimi": {"upsample_groups": 32, "vector_quantization_hidden_dimension": 32, "upsampling_ratios": [8, 8]},
    "sam_vision_model": {"output_channels": 32, "num_pos_feats": 16, "window_size": 2, "global_attn_indexes": []},
    "rt_detr": {
        **{"encoder_in_channels": [32, 64, 128], "decoder_in_channels": [32] * 3, "num_denoising": 0},
        "initializer_range": 0.1,  # With less, all scores are equal, and `topk` may choose any of them.
    },
    "depth_anything": {"reassemble_hidden_size": 32, "fusion_hidden_size": 16},
}


def _shrunk(config: transformers.PreTrainedConfig, is_part: bool = False) -> transformers.PreTrainedConfig:
    changes: dict[str, Any] = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value, is_part=True)
        elif type(value) is int and name in _SMALL:
            changes[name] = _SMALL[name]
        elif isinstance(value, list | tuple) and name in _SMALL_STAGES:
            changes[name] = list(map(_SMALL_STAGES[name], range(len(value))))
    if is_part and (stages := getattr(config, "out_indices", None)):  # A backbone keeps as many outputs as it had.
        is_staged = "depths" in changes
        changes |= {"out_indices": list(stages if is_staged else range(1, len(stages) + 1))}
        changes |= {} if is_staged else {"num_hidden_layers": len(stages), "reshape_hidden_states": False}
    if config.is_encoder_decoder:
        changes["decoder_start_token_id"] = 1
    return type(config)(**changes | _OWN_SETTINGS.get(config.model_type, {}))


def _tokens(rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(3, _VOCABULARY, (rows, length))
    ids[:, -1] = 2
    mask = torch.ones_like(ids)
    mask[1:, 0] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _inputs(model: Any, rows: int, length: int, side: int) -> dict[str, torch.Tensor]:
    taken, given = inspect.signature(model.forward).parameters, {}
    if model.main_input_name == "input_values":
        channels = [model.config.audio_channels] if hasattr(model.config, "audio_channels") else []
        return {"input_values": torch.randn(rows, *channels, length * 640)}
    if "pixel_values" in taken and "ForCausalLM" not in type(model).__name__:
        given["pixel_values"] = torch.randn(rows, 3, side, side)
    if "spatial_shapes" in taken:  # Pictures come as lists of patches.
        given["pixel_values"] = torch.randn(rows, (side // 16) ** 2, 3 * 16 * 16)
        given["pixel_attention_mask"] = torch.ones(given["pixel_values"].shape[:2], dtype=torch.int32)
        given["spatial_shapes"] = torch.full((rows, 2), side // 16)
    if "input_ids" in taken:
        given |= _tokens(rows, length)
    if "decoder_input_ids" in taken:
        given["decoder_input_ids"] = _tokens(rows, length - 2)["input_ids"]
    return given


def _is_tiny(make: Callable[[], torch.nn.Module]) -> bool:
    with torch.device("meta"):
        model = make()
    return (
        sum(each.numel() for each in model.parameters()) <= _MOST_WEIGHTS and len([*model.modules()]) <= _MOST_MODULES
    )


def _first_that_runs(model: torch.nn.Module, *calls: Call) -> Call:
    for args, kwargs in calls:
        try:
            model(*args, **kwargs)
            return args, kwargs
        except Exception as error:
            failure = error
    raise NotTiny(f"it fails in eager: {failure}")


def _from_transformers(family: str, class_name: str) -> Member:
    make = functools.partial(getattr(transformers, class_name), _shrunk(transformers.AutoConfig.for_model(family)))
    if family not in _OWN_SETTINGS and not _is_tiny(make):
        raise NotTiny("it stays large")
    model = make().eval()
    first = _first_that_runs(model, ((), _inputs(model, 1, 7, _SIDE)))
    second = _first_that_runs(model, *(((), _inputs(model, 3, 12, side)) for side in (96, _SIDE)))
    return Member(model, [first, second], model.can_generate())


def _with_pictures(model: torch.nn.Module, side: int = _SIDE) -> Member:
    first = _first_that_runs(model.eval(), ((torch.randn(1, 3, side, side),), {}))
    return Member(
        model, [first, _first_that_runs(model, *(((torch.randn(3, 3, n, n),), {}) for n in (side + 32, side)))]
    )


def _from_timm(module: str) -> Member:
    """The first of the module's models that one of timm's usual keywords makes small."""
    stages = (1, 1, 1, 1)
    smaller = [{"depth": 1}, {"depths": stages}, {"layers": stages}, {"depth_multiplier": 0.1}, {}]
    for name in timm.list_models(module=module)[:3]:
        for keywords in (sized | each for sized in ({"img_size": _SIDE}, {}) for each in smaller):
            make = functools.partial(timm.create_model, name, num_classes=5, **keywords)
            with contextlib.suppress(Exception):
                if _is_tiny(make):
                    return _with_pictures(make())
    raise NotTiny("it stays large")


def _mask_rcnn() -> Member:
    detection = torchvision.models.detection
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU())
    backbone.out_channels = 8
    model = detection.MaskRCNN(
        backbone,
        3,
        min_size=64,
        max_size=96,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),)),
        rpn_post_nms_top_n_test=6,
        box_detections_per_img=3,
    )
    return Member(model.eval(), [(([torch.rand(3, *size)],), {}) for size in ((60, 80), (70, 50))])


def _torchvision() -> dict[str, Callable[[], Member]]:
    models = torchvision.models
    stage = models.convnext.CNBlockConfig
    makers = {
        "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], 5),
        "densenet": lambda: models.DenseNet(4, (2, 2), 8, num_classes=5),
        "shufflenet_v2": lambda: models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 16, 16], 5),
        "convnext": lambda: models.ConvNeXt([stage(8, 16, 1), stage(16, None, 1)], layer_scale=1.0, num_classes=5),
        "swin": lambda: models.SwinTransformer([4, 4], 8, [2], [2], [4, 4], num_classes=5),
    }
    return {name: lambda make=make: _with_pictures(make()) for name, make in makers.items()} | {"mask_rcnn": _mask_rcnn}


def _diffusers() -> dict[str, Callable[[], Member]]:
    blocks = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
    layers = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2, "in_channels": 4}
    texts = {"joint_attention_dim": 8, "pooled_projection_dim": 8}

    def member(cls: Any, settings: dict[str, Any], inputs: Callable[[int, int], dict[str, Any]]) -> Member:
        return Member(cls(**settings).eval(), [((), inputs(1, 8)), ((), inputs(3, 12))])

    def picture(rows: int, side: int) -> dict[str, Any]:
        return {"sample": torch.randn(rows, 3, side, side)}

    def noisy(rows: int, side: int) -> dict[str, Any]:
        return picture(rows, side) | {"timestep": torch.tensor(side)}

    def prompted(rows: int, side: int) -> dict[str, Any]:
        return noisy(rows, side) | {"encoder_hidden_states": torch.randn(rows, side - 3, 8)}

    def latents(rows: int, side: int) -> dict[str, Any]:
        prompt = {"encoder_hidden_states": torch.randn(rows, 5, 8), "pooled_projections": torch.randn(rows, 8)}
        return prompt | {"hidden_states": torch.randn(rows, 4, side, side), "timestep": torch.rand(rows)}

    def patches(rows: int, side: int) -> dict[str, Any]:
        places = {"img_ids": torch.rand(side, 3), "txt_ids": torch.zeros(5, 3)}
        return latents(rows, side) | places | {"hidden_states": torch.randn(rows, side, 4)}

    def stages(down: str, up: str) -> dict[str, Any]:
        return blocks | {
            "down_block_types": (down,),
            "up_block_types": (up,),
            "attention_head_dim": 2,
            "in_channels": 3,
        }

    recipes = {
        "AutoencoderKL": (blocks, picture),
        "VQModel": (blocks, picture),
        "UNet2DModel": (stages("AttnDownBlock2D", "UpBlock2D"), noisy),
        "UNet2DConditionModel": (stages("DownBlock2D", "UpBlock2D") | {"cross_attention_dim": 8}, prompted),
        "SD3Transformer2DModel": (layers | texts | {"caption_projection_dim": 16, "out_channels": 4}, latents),
        "FluxTransformer2DModel": (layers | texts | {"num_single_layers": 1, "axes_dims_rope": (2, 2, 4)}, patches),
    }
    return {name: functools.partial(member, getattr(diffusers, name), *recipe) for name, recipe in recipes.items()}


def registries() -> dict[str, dict[str, Callable[[], Member]]]:
    """By library, and then by architecture. A family of transformers' stands once, with the first head that it has."""
    heads = [
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
        auto.MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES,
        auto.MODEL_MAPPING_NAMES,
    ]
    classes = {family: name for head in reversed(heads) for family, name in head.items() if isinstance(name, str)}
    return {
        "transformers": {
            family: functools.partial(_from_transformers, family, name) for family, name in classes.items()
        },
        "timm": {module: functools.partial(_from_timm, module) for module in timm.list_modules()},
        "diffusers": _diffusers(),
        "torchvision": _torchvision(),
    }
