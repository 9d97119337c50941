"""Writes a Llama or an LFM2 as GGUF, in f16 and without a tokenizer. llama.cpp's packages lack its converter."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "lfm2": gguf.MODEL_ARCH.LFM2, "lfm2_moe": gguf.MODEL_ARCH.LFM2MOE}


def _describe(model: Any, writer: gguf.GGUFWriter) -> None:
    config = model.config
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "llama":
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        return
    writer.add_head_count_kv([0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types])
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_shortconv_l_cache(config.conv_L_cache)
    if config.model_type == "lfm2_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_leading_dense_block_count(config.num_dense_layers)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def _tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    config = model.config
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    biases = [(name, bias) for name, bias in model.named_buffers() if name.endswith("expert_bias")]
    for name, weight in (*model.named_parameters(), *biases):
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if name.endswith("experts.gate_up_proj"):
            yield from zip((f"{block}.ffn_{half}_exps.weight" for half in ("gate", "up")), weight.chunk(2, 1))
        elif name.endswith("experts.down_proj"):
            yield f"{block}.ffn_down_exps.weight", weight
        elif name.endswith("expert_bias"):
            yield f"{block}.exp_probs_b.bias", weight
        else:
            if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                # It rotates neighbours, not halves.
                weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            yield names.get_name(name, try_suffixes=[".weight"]), weight.squeeze(1) if weight.dim() == 3 else weight


def write(model: Any, path: Path) -> None:
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[model.config.model_type]])
    _describe(model, writer)
    for name, weight in _tensors(model):
        stays_wide = weight.dim() == 1 or "shortconv.conv" in name or "ffn_gate_inp" in name
        writer.add_tensor(
            name, np.ascontiguousarray(weight.detach().to(torch.float32 if stays_wide else torch.float16))
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
