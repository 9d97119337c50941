"""Language models in each engine, behind one interface. Peers convert a model once, with their own tools."""

from __future__ import annotations

import ctypes
import functools
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import torchkiln
from torchkiln import aot
from torchkiln.common.progress import step

CACHE_LENGTH = 2048


@dataclass
class Job:
    name: str  # on Hugging Face, or a folder
    folder: Path
    threads: int
    reuse: bool = False  # our own artifacts, from the last run
    loader: Any = transformers.AutoModelForCausalLM
    cache_length: int = CACHE_LENGTH

    @functools.cached_property
    def model(self) -> Any:
        return self.loader.from_pretrained(self.name, dtype="float32")

    def made(self, name: str, make: Callable[[Path], Any], again: bool = False) -> Path:
        """The file or folder `name`, which appears only when `make` has finished it."""
        path, partial = self.folder / name, self.folder / f"{name}.partial"
        if again or not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            with step(f"Making {path}"):
                make(partial / name)
            (partial / name).replace(path)
            shutil.rmtree(partial)
        return path


@dataclass
class Decoder:
    path: Path
    stream: Callable[[list[int], int], Iterator[Any]]  # yields once for each of so many greedy tokens
    logits: Callable[[list[int]], np.ndarray] | None
    yields_times: bool = False  # at which the tokens came, since it cannot pause between them

    def rates(self, prompt: list[int], count: int) -> tuple[float, float]:
        """Tokens a second of the prompt, and of those after the first."""
        time.sleep(0.25)  # so that the last engine's threads stop spinning
        start = time.perf_counter()
        first, *later = [each if self.yields_times else time.perf_counter() for each in self.stream(prompt, count)]
        return len(prompt) / (first - start), len(later) / (later[-1] - first)

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in (self.path.iterdir() if self.path.is_dir() else [self.path]))


def our_generator(job: Job, bits: int, max_batch: int = 1, max_length: int | None = CACHE_LENGTH) -> tuple[Path, Any]:
    def make(path: Path) -> None:
        model = torchkiln.quantize(job.model, mode=f"weight_int{bits}")
        tokenizer = transformers.AutoTokenizer.from_pretrained(job.name)
        aot.export_generator(model, max_length=max_length, max_batch=max_batch, tokenizer=tokenizer).compile(path)

    path = job.made(f"int{bits}-batch{max_batch}.vmfb", make, again=not job.reuse)
    return path, torchkiln.load_generator(path, threads=job.threads)


def exactly(count: int) -> dict[str, Any]:
    return {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}


def ours(job: Job, bits: int) -> Decoder:
    path, generator = our_generator(job, bits)
    return Decoder(path, lambda prompt, count: generator.stream(prompt, **exactly(count)), generator.logits)


def _gguf_file(job: Job, kind: str) -> Path:
    import llama_cpp as llama
    from llama_cpp._logger import set_verbose

    from benchmarks import gguf_files

    def quantize(path: Path) -> None:
        source = job.made("f16.gguf", lambda path: gguf_files.write(job.model, path))
        options = llama.llama_model_quantize_default_params()
        options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp cannot quantize to {kind}")

    set_verbose(False)
    llama.llama_backend_init()
    return job.made(f"{kind}.gguf", quantize)


def llama_cpp(job: Job, kind: str) -> Decoder:
    import llama_cpp as llama

    path = _gguf_file(job, kind)
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx = options.n_batch = job.cache_length
    options.n_threads = options.n_threads_batch = job.threads
    context, batch = llama.llama_init_from_model(model, options), llama.llama_batch_init(job.cache_length, 0, 1)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def feed(tokens: list[int], start: int, wanted: int) -> np.ndarray:
        if start == 0:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0] = token, start + at, 1, 0
            batch.logits[at] = at >= len(tokens) - wanted
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama.cpp cannot decode")
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (wanted, vocabulary))

    def stream(tokens: list[int], count: int) -> Iterator[int]:
        start = 0
        for _ in range(count):
            tokens, start = [int(feed(tokens, start, 1).argmax())], start + len(tokens)
            yield tokens[0]

    return Decoder(path, stream, lambda tokens: feed(tokens, 0, len(tokens)).copy())


def onnxruntime_genai(job: Job, all_logits: bool = True) -> Decoder:
    import onnxruntime_genai as genai

    def build(path: Path) -> None:
        if not (source := Path(job.name)).is_dir():
            job.model.save_pretrained(source := path.with_name("source"))
            transformers.AutoTokenizer.from_pretrained(job.name).save_pretrained(source)
        options = ["-i", source, "-o", path, "-c", path.with_name("cache"), "-p", "int4", "-e", "cpu"]
        extras = ["--extra_options", "hf_token=false", f"prune_lm_head={str(not all_logits).lower()}"]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options, *extras]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"ONNX Runtime's builder failed:\n{done.stderr[-2000:]}")

    path = job.made("onnxruntime-int4" if all_logits else "onnxruntime-int4-last", build)
    config = genai.Config(str(path))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": job.threads}}}}))
    model = genai.Model(config)
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=job.cache_length, min_length=job.cache_length, do_sample=False)
    fresh = [genai.Generator(model, options)]  # Recurrent state cannot be rewound, so the next is made after a reply.

    def stream(tokens: list[int], count: int) -> Iterator[Any]:
        fresh[0].append_tokens(np.array(tokens, np.int32))
        for _ in range(count):
            fresh[0].generate_next_token()
            yield fresh[0].get_next_tokens()
        fresh[0] = genai.Generator(model, options)

    def logits(tokens: list[int]) -> np.ndarray:
        generator = genai.Generator(model, options)
        generator.append_tokens(np.array(tokens, np.int32))
        return generator.get_output("logits")[0]

    return Decoder(path, stream, logits)


def openvino_genai(job: Job) -> Decoder:
    """It reads llama.cpp's file, of the few architectures that it knows there. It gives no logits."""
    import openvino
    import openvino_genai as genai
    from openvino_tokenizers import convert_tokenizer

    def convert(folder: Path) -> None:
        """It wants a tokenizer, though it is given tokens."""
        parts = convert_tokenizer(transformers.AutoTokenizer.from_pretrained(job.name), with_detokenizer=True)
        for name, part in zip(("tokenizer", "detokenizer"), parts, strict=True):
            openvino.save_model(part, folder / f"openvino_{name}.xml")

    path, tokenizer = _gguf_file(job, "Q4_0"), genai.Tokenizer(job.made("openvino-tokenizer", convert))
    pipeline = genai.LLMPipeline(path, tokenizer, "CPU", INFERENCE_NUM_THREADS=job.threads)

    def stream(tokens: list[int], count: int) -> Iterator[float]:
        class Clock(genai.StreamerBase):
            def write(self, token: Any) -> Any:
                times.append(time.perf_counter())
                return genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        times: list[float] = []
        settings = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        pipeline.generate(openvino.Tensor(np.array([tokens])), settings, Clock())
        return iter(times)

    return Decoder(path, stream, None, yields_times=True)


def ctranslate2_folder(job: Job) -> Path:
    from ctranslate2.converters import TransformersConverter

    return job.made("ctranslate2-int8", lambda path: TransformersConverter(job.name).convert(path, quantization="int8"))


def ctranslate2(job: Job) -> Decoder:
    from ctranslate2 import Generator

    path, tokenizer = ctranslate2_folder(job), transformers.AutoTokenizer.from_pretrained(job.name)
    generator = Generator(str(path), compute_type="int8", intra_threads=job.threads)

    def stream(tokens: list[int], count: int) -> Iterator[Any]:
        return generator.generate_tokens(tokenizer.convert_ids_to_tokens(tokens), max_length=count, min_length=count)

    return Decoder(path, stream, lambda tokens: np.array(generator.forward_batch([tokens]))[0])


OURS = "torchkiln"
ENGINES: dict[int, dict[str, Callable[[Job], Decoder]]] = {  # by the bits of a weight
    4: {
        "onnxruntime-genai int4": onnxruntime_genai,
        "llama.cpp Q4_0": lambda job: llama_cpp(job, "Q4_0"),
        OURS: lambda job: ours(job, 4),
    },
    8: {
        "ctranslate2 int8": ctranslate2,
        "llama.cpp Q8_0": lambda job: llama_cpp(job, "Q8_0"),
        OURS: lambda job: ours(job, 8),
    },
}
