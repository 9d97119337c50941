"""Whisper and T5 in int8 against CTranslate2, and whether each gives the f32 model's text."""

from __future__ import annotations

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks import decoders
from benchmarks.decoders import Job
from benchmarks.turns import median_milliseconds

MODELS = {"whisper-tiny": "openai/whisper-tiny", "t5-small": "google-t5/t5-small"}
# There are several, and they take turns, so that no engine can reuse what it has encoded.
_SENTENCES = (
    "The weather is very good today, and we are going to walk to the market with our children.",
    "Please open the window and turn off the light before you leave the room this evening.",
)
_MOST_TOKENS = 64

Texts = dict[str, Callable[[], list[str]]]


def _spoken(job: Job, number: int) -> np.ndarray:
    import scipy.io.wavfile
    import scipy.signal

    def speak(path: Path) -> None:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, _SENTENCES[number]], check=True)

    rate, samples = scipy.io.wavfile.read(job.made(f"speech{number}.wav", speak))
    return scipy.signal.resample_poly(samples / 32768, 16000, rate)


def _whisper(job: Job) -> Texts:
    import ctranslate2

    job.loader, processor = transformers.AutoModelForSpeechSeq2Seq, transformers.AutoProcessor.from_pretrained(job.name)
    clips = [_spoken(job, number) for number in range(len(_SENTENCES))]
    features = processor(clips, sampling_rate=16000, return_tensors="pt").input_features
    settings = {"language": "en", "task": "transcribe", "max_new_tokens": _MOST_TOKENS}
    peer = ctranslate2.models.Whisper(
        str(decoders.ctranslate2_folder(job)), compute_type="int8", intra_threads=job.threads
    )
    start, generator = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"], _ours(job)

    def theirs(clip: np.ndarray) -> list[int]:
        return peer.generate(ctranslate2.StorageView.from_array(clip[None]), [start], beam_size=1)[0].sequences_ids[0]

    def texts(tokens: list[list[int]]) -> list[str]:
        return processor.batch_decode(tokens, skip_special_tokens=True)

    return {
        "f32": lambda: texts(job.model.generate(features, **settings)),
        "ctranslate2": lambda: texts([theirs(clip) for clip in features.numpy()]),
        decoders.OURS: lambda: texts(generator.generate(features.numpy(), **settings)),
    }


def _t5(job: Job) -> Texts:
    import ctranslate2

    job.loader, tokenizer = transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer.from_pretrained(job.name)
    prompts = [f"translate English to German: {sentence}" for sentence in _SENTENCES]
    ids, generator = tokenizer(prompts).input_ids, _ours(job)
    peer = ctranslate2.Translator(str(decoders.ctranslate2_folder(job)), compute_type="int8", intra_threads=job.threads)

    def theirs(prompt: list[int]) -> list[int]:
        (result,) = peer.translate_batch([tokenizer.convert_ids_to_tokens(prompt)], beam_size=1)
        return tokenizer.convert_tokens_to_ids(result.hypotheses[0])

    def texts(tokens: list[list[int]]) -> list[str]:
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    padded = tokenizer(prompts, padding=True, return_tensors="pt")
    return {
        "f32": lambda: texts(job.model.generate(**padded, max_new_tokens=_MOST_TOKENS)),
        "ctranslate2": lambda: texts([theirs(prompt) for prompt in ids]),
        decoders.OURS: lambda: texts(generator.generate(ids, max_new_tokens=_MOST_TOKENS)),
    }


def _ours(job: Job) -> Any:
    return decoders.our_generator(job, 8, max_length=None)[1]


HEADER = ["ms a sentence, int8", "ctranslate2", decoders.OURS, "over ctranslate2", "f32's text: theirs", "ours"]


def row(name: str, job: Job, rounds: int) -> list[str]:
    calls = (_whisper if name.startswith("whisper") else _t5)(job)
    expected = calls.pop("f32")()
    same = [f"{sum(map(str.__eq__, call(), expected))} of {len(expected)}" for call in calls.values()]
    theirs, ours = (each / len(_SENTENCES) for each in median_milliseconds(calls, rounds).values())
    return [name, f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}", *same]
