"""Text in and text out, with the tokenizer that an artifact holds, and without transformers."""
