"""Small random members of transformers' families: a generator's greedy tokens and logits must be transformers'.

python -m conformance.generators [family ...]
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch
import transformers

import torchkiln
from torchkiln import aot

MAX_LENGTH = 80  # long enough for the kernel that skips hidden keys
VOCABULARY = 96
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Wide weights keep the likeliest token well ahead of the next, and dependent on the context.
_COMMON = {**_TOKENS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
_GROUPED = {**_COMMON, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = {**_GROUPED, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
_DELTA = {
    **_GROUPED,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_BART = {**_TOKENS, **_HALVES, "d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1}
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": _COMMON,
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 6},
    "gemma": _GROUPED,
    "gemma2": _WINDOWED,
    "gemma3_text": _WINDOWED,
    "phi": {**_COMMON, "intermediate_size": 48},
    "phi3": _GROUPED,
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "qwen3_moe": {**_GROUPED, **_EXPERTS},
    "gpt_oss": {**_WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_neo": {**_COMMON, "attention_types": [[["global", "local"], 1]], "window_size": 6},
    "qwen3_5_text": _DELTA,
    "qwen3_next": {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {
        **_GROUPED,
        **_MAMBA,
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
    },
    "falcon_h1": {**_GROUPED, **_MAMBA, "mamba_d_ssm": 64},
    "mamba2": {**_COMMON, "num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 8},
    "mamba": {**_COMMON, "state_size": 8},
    "jamba": {**_GROUPED, **_EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "gpt_neox": {**_COMMON, "intermediate_size": 48},
    "opt": {**_COMMON, "ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": _COMMON,
    "falcon": _COMMON,
    "t5": {**_TOKENS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "decoder_start_token_id": 0},
    "bart": _BART,
    "marian": _BART,
    "whisper": {**_BART, "num_mel_bins": 8, "max_source_positions": 12, "begin_suppress_tokens": [2, 7]},
}


def small_model(family: str, **changes: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    if family != "whisper":
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        return kind.from_config(config).eval()
    model = transformers.AutoModelForSpeechSeq2Seq.from_config(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **{name: getattr(config, name) for name in ("eos_token_id", "pad_token_id", "decoder_start_token_id")},
        lang_to_id={"<|en|>": 90, "<|fr|>": 91, "<|de|>": 92},
        task_to_id={"transcribe": 93, "translate": 94},
        no_timestamps_token_id=95,
        is_multilingual=True,
        begin_suppress_tokens=config.begin_suppress_tokens,
        suppress_tokens=[5, 6],
    )
    return model


def some_prompts(model: Any, lengths: tuple[int, ...] = (3, 17, 1, 9, 37)) -> list[torch.Tensor]:
    if model.main_input_name == "input_features":
        return [torch.randn(model.config.num_mel_bins, 2 * model.config.max_source_positions) for _ in lengths]
    return [torch.randint(3, VOCABULARY, (length,)) for length in lengths]


def expected_tokens(model: Any, prompt: Any, **settings: Any) -> list[int]:
    """The new tokens that transformers gives for one prompt."""
    tokens = model.generate(torch.as_tensor(prompt)[None], **settings)[0].tolist()
    if model.main_input_name == "input_features":
        return tokens
    return tokens[1 if model.config.is_encoder_decoder else len(prompt) :]


def check(model: Any, generator: Any) -> None:
    prompts = some_prompts(model)
    expected = [expected_tokens(model, prompt, max_new_tokens=10) for prompt in prompts]
    actual = generator.generate(prompts, max_new_tokens=10, prefill_chunk_size=7)
    assert actual == expected, f"{actual} instead of {expected}"
    more = {"decoder_input_ids": torch.randint(3, VOCABULARY, (11,))} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        logits = model(prompts[1][None], **{name: ids[None] for name, ids in more.items()}).logits[0]
    # Sums in another order differ by a few f32 roundings of the largest logit, in each layer.
    tolerance = 1e-4 * float(logits.abs().max())
    torch.testing.assert_close(torch.from_numpy(generator.logits(prompts[1], **more)), logits, rtol=0, atol=tolerance)


def small_generator(model: Any, max_batch: int = 3) -> Any:
    exported = aot.export_generator(model, max_length=MAX_LENGTH, max_batch=max_batch)
    return torchkiln.load_generator(exported.compile(), threads=1)


def main() -> int:
    transformers.logging.set_verbosity_error()
    failures = 0
    for family in sys.argv[1:] or FAMILIES:
        try:
            model = small_model(family)
            check(model, small_generator(model))
            print(f"{family}: ok", flush=True)
        except Exception:
            failures += 1
            print(f"{family}: {traceback.format_exc()}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
