"""Saves a Hugging Face language model as the C library that generate.c calls. The prompt is given as tokens.

python examples/c/generate.py
cc -I. examples/c/generate.c writer/*.c writer/*.o -pthread -lm -o generate
./generate 20 464 1266 835 284 2193 257 3303 318
"""

import argparse

import transformers

from torchkiln import aot


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--target", default="host")
    options = parser.parse_args(arguments)

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    aot.export_generator(model).save_library("writer", target=options.target)


if __name__ == "__main__":
    main()
