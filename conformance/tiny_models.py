"""Small transformers models with random weights, and inputs for them."""

from __future__ import annotations

from typing import Any

import torch
import transformers

_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"the a cat dog sat ran on mat and".split()]
TEXTS = ["the cat sat", "a dog", "the dog sat on a mat and the cat ran", "cat"]
TOKENS = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PROMPTS = {
    "input_ids": torch.tensor([[5, 6, 7, 5, 6], [0, 0, 9, 4, 8]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]),
}


def save_bert(folder: Any, cls: Any) -> str:
    """With a tokenizer, as a published model has."""
    config = transformers.BertConfig(
        vocab_size=len(_WORDS), hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    cls(config).save_pretrained(folder)
    transformers.BertTokenizer({word: index for index, word in enumerate(_WORDS)}).save_pretrained(folder)
    return str(folder)


def tiny_llama() -> Any:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, max_position_embeddings=64, initializer_range=0.5, **sizes, **TOKENS
    )
    return transformers.LlamaForCausalLM(config).eval()
