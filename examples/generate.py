"""Compiles a Hugging Face language model, and continues a text with it.

python examples/generate.py "Once upon a time" --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse

import transformers

import torchkiln
from torchkiln import aot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate at most")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    generator = torchkiln.load_generator(aot.export_generator(model).compile())

    prompt = tokenizer(options.prompt).input_ids
    print(tokenizer.decode([*prompt, *generator.stream(prompt, max_new_tokens=options.tokens)]))


if __name__ == "__main__":
    main()
