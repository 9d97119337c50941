"""Small random vision-language models, and a batch with pictures for each."""

from __future__ import annotations

from typing import Any

import torch
import transformers

_PICTURE = 90  # the token that stands for a part of one
_TEXT = {
    **{"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3},
    **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16},
    **{"num_attention_heads": 2, "num_key_value_heads": 1},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SQUARES = {**_VISION, "image_size": 8, "patch_size": 4}
_QWEN_TEXT = {**_TEXT, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_QWEN_VISION = {**_VISION, "depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32}
_QWEN = {"image_token_id": _PICTURE, "video_token_id": 91, "vision_start_token_id": 92, "text_config": _QWEN_TEXT}
FAMILIES: dict[str, dict[str, Any]] = {
    "llava": {
        "text_config": {**_TEXT, "model_type": "llama"},
        "vision_config": _SQUARES,
        "image_token_index": _PICTURE,
        "vision_feature_layer": -1,
    },
    "smolvlm": {"text_config": _TEXT, "vision_config": _SQUARES, "image_token_id": _PICTURE, "scale_factor": 1},
    "gemma3": {
        "text_config": {**_TEXT, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _SQUARES,
        "image_token_index": _PICTURE,
        "mm_tokens_per_image": 4,
        "tie_word_embeddings": False,
    },
    "qwen2_5_vl": {**_QWEN, "vision_config": {**_QWEN_VISION, "fullatt_block_indexes": [0]}},
    "qwen3_vl": {**_QWEN, "vision_config": {**_QWEN_VISION, "deepstack_visual_indexes": [0]}},
}


def model_and_batch(family: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """Two prompts of different lengths, with a picture of four tokens each."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.generation_config.update(suppress_tokens=[_PICTURE, 91], pad_token_id=0)
    tokens = torch.tensor([[5, 6, 92, *[_PICTURE] * 4, 7, 8, 9], [0, 0, 92, *[_PICTURE] * 4, 3, 11, 4]])
    batch = {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "pixel_values": torch.randn(2, 3, 8, 8)}
    types = (tokens == _PICTURE).long()
    if family.startswith("qwen"):
        grids = torch.tensor([[1, 4, 4]] * 2)
        batch |= {"pixel_values": torch.randn(32, 24), "image_grid_thw": grids, "mm_token_type_ids": types}
    elif family == "smolvlm":
        batch["pixel_values"] = batch["pixel_values"][:, None]
    elif family == "gemma3":
        batch["token_type_ids"] = types
    return model, batch
