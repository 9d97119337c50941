"""Small transformers models with random weights, saved with a tokenizer as a published one would be."""

import transformers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"the a cat dog sat ran on mat and".split()]


def save_bert(folder, cls):
    config = transformers.BertConfig(
        vocab_size=len(WORDS), hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    cls(config).save_pretrained(folder)
    transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)
