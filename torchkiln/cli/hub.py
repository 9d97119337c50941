"""Loads a model by its name on Hugging Face, or from a saved folder, with the library and the task that it names."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchkiln.cli.embedders import Embedder
from torchkiln.cli.narrow_checkpoints import matrices_in, matrix_dtype
from torchkiln.errors import ArgumentError, ExportError, TorchkilnError
from torchkiln.quantization.borrowed import borrow_matrices

Inputs = dict[str, torch.Tensor]

SENTENCES = (
    "A compiler turns a model into machine code ahead of time.",
    "The ferry left at dawn, and by noon we could no longer see the coast or the hills behind it.",
    "Is it going to rain?",
)
_IMAGE_SIZE = 224
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
_FILES_THAT_NAME_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_OWN_CODE = "it comes with Python code of its own. If you trust that code, pass --trust-remote-code"


def _library(name: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ExportError(f"this model needs {package or name}: pip install {package or name}") from None


def _parameters(model: torch.nn.Module) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


class Pretrained:
    """`trust_remote_code` says whether a model's own code is run or ignored. If None, such a model is refused.

    With `borrows`, a transformers model's matrices stay in its checkpoint. It can then be quantized, but not exported.
    """

    def __init__(
        self, name: str, trust_remote_code: bool | None, prompt: str | None = None, borrows: bool = False
    ) -> None:
        self._borrows = borrows
        self.name, self._trust = name, {"trust_remote_code": bool(trust_remote_code)}
        self._refuses_own_code, self._prompt = trust_remote_code is None, prompt
        self._config: Any = None
        self.unused_inputs: set[str] = set()  # that the tokenizer makes
        self.tokenizer: Any = None
        self._images: Any = None
        self._sounds: Any = None
        self._image_shape: tuple[int, ...] | None = None
        with self._explained():
            self.model = self._load().eval()
        if prompt is not None and not isinstance(self.model, Embedder):
            raise ArgumentError(f"--prompt is for sentence-transformers models, and {name!r} is none")

    @property
    def positions(self) -> int | None:
        """The size of the model's table of positions."""
        count = self._config and getattr(self._config.get_text_config(), "max_position_embeddings", None)
        return count if isinstance(count, int) and count > 0 else None

    @property
    def reserved_positions(self) -> int:
        """Some models count positions from their padding token on."""
        tables = (each for name, each in self.model.named_modules() if name.endswith("position_embeddings"))
        return next((each.padding_idx + 1 for each in tables if getattr(each, "padding_idx", None) is not None), 0)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TorchkilnError:
            raise
        except Exception as error:  # The libraries have no error class in common.
            cause = " ".join(str(error).split())[:400] or type(error).__name__
            if "trust_remote_code" in str(error):
                cause = _OWN_CODE
            raise ExportError(f"cannot load {self.name!r}: {cause}") from None

    def _file(self, name: str) -> Path | None:
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, name)).is_file() else None
        hub = _library("huggingface_hub", "transformers")
        try:
            return Path(hub.hf_hub_download(self.name, name))
        except hub.errors.EntryNotFoundError:
            return None
        except hub.errors.HfHubHTTPError as error:
            raise ExportError(
                f"{self.name!r} is no file or folder, and Hugging Face gives no model of that name "
                f"(status {error.response.status_code}). For a private or gated model, run `hf auth login`"
            ) from None

    def _json(self, name: str) -> Any:
        return (path := self._file(name)) and json.loads(path.read_bytes())

    def _shards(self) -> list[Path]:
        if whole := self._file("model.safetensors"):
            return [whole]
        index = self._json("model.safetensors.index.json") or {}
        return list(filter(None, map(self._file, set(index.get("weight_map", {}).values()))))

    def _refuse_own_code(self, folder: str) -> None:
        """transformers would take its own class of the same model type, without a word."""
        for name in _FILES_THAT_NAME_CODE if self._refuses_own_code else ():
            if (self._json(Path(folder, name).as_posix()) or {}).get("auto_map"):
                raise ExportError(
                    f"cannot load {self.name!r}: {_OWN_CODE}. If transformers' own classes are the same model, "
                    "pass --ignore-remote-code"
                )

    def _require_every_weight(self, model: Any, missing: set[str]) -> None:
        """transformers fills in random values for the weights that a checkpoint lacks."""
        if getattr(model, "pooler", None) is not None and any(name.startswith("pooler.") for name in missing):
            model.pooler, missing = None, {name for name in missing if not name.startswith("pooler.")}
        if missing:
            raise ExportError(
                f"the checkpoint of {self.name!r} lacks {len(missing)} of the weights of a {type(model).__name__}, "
                f"such as {min(missing)}, so they would be random. Its tensors may have other names, as after "
                "nn.DataParallel or torch.compile: save the model itself, with save_pretrained"
            )

    def _load(self) -> torch.nn.Module:
        modules = self._json("modules.json") or []
        for folder in {"", *(each.get("path", "") for each in modules[:1])}:
            self._refuse_own_code(folder)
        if modules:
            kind = (self._json("config_sentence_transformers.json") or {}).get("model_type", "SentenceTransformer")
            if kind != "CrossEncoder":
                return self._load_embedder(kind, modules[0].get("path", ""))
        config = self._json("config.json")
        if self._file("model_index.json") if config is None else "_diffusers_version" in config:
            raise ExportError(f"{self.name!r} is for diffusers; in Python, give its UNet and VAE to torchkiln.optimize")
        if config is None:
            where = "folder" if Path(self.name).is_dir() else "name that can be reached, or no repository"
            raise ExportError(
                f"{self.name!r} is no {where} with a config.json. Give a model of transformers, "
                "sentence-transformers or timm, or a .pt2 file from torch.export.save"
            )
        if "pretrained_cfg" in config and "model_type" not in config:
            return self._load_timm()
        return self._load_transformer(config)

    def _load_embedder(self, kind: str, folder: str) -> torch.nn.Module:
        library = _library("sentence_transformers", "sentence-transformers")
        if kind not in ("SentenceTransformer", "SparseEncoder"):
            raise ExportError(f"{self.name!r} is a {kind}; in Python, give it to torchkiln.optimize")
        model = getattr(library, kind)(self.name, device="cpu", model_kwargs={"dtype": torch.float32}, **self._trust)
        if not hasattr(getattr(model, "tokenizer", None), "model_input_names"):
            raise ExportError(f"{self.name!r} does not take padded tokens; in Python, give it to torchkiln.optimize")
        inner = model.transformers_model
        if self._file(Path(folder, "config.json").as_posix()):  # The library does not say what it could not load.
            options = {"config": inner.config, "subfolder": folder, "output_loading_info": True}
            self._require_every_weight(inner, set(inner.from_pretrained(self.name, **options)[1]["missing_keys"]))
        self.tokenizer, self._config, self._takes = model.tokenizer, inner.config, _parameters(inner)
        return Embedder(model, self._prompt)

    def _load_timm(self) -> torch.nn.Module:
        timm = _library("timm")
        origin = "local-dir" if Path(self.name).is_dir() else "hf-hub"
        model = timm.create_model(f"{origin}:{self.name}", pretrained=True)
        self._image_shape = tuple(model.pretrained_cfg["input_size"])
        return model

    def _load_transformer(self, config: dict[str, Any]) -> torch.nn.Module:
        transformers = _library("transformers")
        architecture = next(iter(config.get("architectures") or ()), "")
        own = {auto: str(code) for auto, code in config.get("auto_map", {}).items() if auto.startswith("AutoModel")}
        remote = [auto for auto, code in own.items() if code.endswith(f".{architecture}")] or list(own)
        cls: Any = getattr(transformers, architecture, None)
        is_model = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
        if not is_model or (remote and self._trust["trust_remote_code"]):
            cls = getattr(transformers, next(iter(remote), "AutoModel"))
        with matrices_in(matrix_dtype(self._shards() if self._borrows else ())):
            model, loading = cls.from_pretrained(
                self.name, dtype=torch.float32, output_loading_info=True, **self._trust
            )
        self._require_every_weight(model, set(loading["missing_keys"]))
        if self._borrows:
            borrow_matrices(model)
        self._config = model.config
        self._takes = takes = _parameters(model)
        if (model.can_generate() or "input_ids" in takes) and any(map(self._file, _TOKENIZER_FILES)):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, **self._trust)
        if not model.can_generate():
            model.config.use_cache = False
            if self._file("preprocessor_config.json") or self._file("processor_config.json"):
                if "pixel_values" in takes:
                    self._images = transformers.AutoImageProcessor.from_pretrained(self.name, **self._trust)
                elif "input_values" in takes or "input_features" in takes:
                    self._sounds = transformers.AutoFeatureExtractor.from_pretrained(self.name, **self._trust)
        return model

    def example(self, count: int, seed: int) -> Inputs:
        """A batch as the model's own tokenizer and processor make it, or else as its config describes it."""
        takes = _parameters(self.model)
        random = np.random.default_rng(seed)
        if self._image_shape:
            return {next(iter(takes)): torch.from_numpy(random.standard_normal((count, *self._image_shape), "f4"))}
        inputs: Inputs = {}
        with self._explained():
            if "input_ids" in takes:
                inputs |= self._texts(count, seed)
            if "pixel_values" in takes:
                inputs |= self._pictures(count, random)
            if self._sounds is not None:
                rate = self._sounds.sampling_rate
                waves = list(random.standard_normal((count, rate + 1600 * seed), "f4") / 10)
                inputs |= self._sounds(waves, sampling_rate=rate, return_tensors="pt")
            elif "input_values" in takes:
                inputs["input_values"] = torch.from_numpy(random.standard_normal((count, 16000), "f4"))
        if not inputs:
            raise ExportError(
                f"{type(self.model).__name__} takes {next(iter(takes))}, for which there is no example; "
                "export it in Python, with aot.export"
            )
        return {name: inputs[name] for name in (*takes, *inputs) if name in inputs}

    def _texts(self, count: int, seed: int) -> Inputs:
        config, positions = self._config.get_text_config(), self.positions or 0
        length = min(64, positions - 2 if positions > 8 else 64) - seed  # Some keep two positions for padding.
        if self.tokenizer is None:
            tokens = torch.randint(config.vocab_size, (count, length), generator=torch.Generator().manual_seed(seed))
            return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        texts = [" ".join(SENTENCES[(seed + row) % 3 :] * (1 + row % 2)) for row in range(count)]
        if self.tokenizer.pad_token is None:
            texts = texts[:1] * count
        padding = self.tokenizer.pad_token is not None
        if isinstance(self.model, Embedder) and self.model.prompt:
            made = self.model.model.preprocess(texts, prompt=self.model.prompt)
            made = {name: made[name] for name in self.tokenizer.model_input_names if name in made}
        else:
            made = self.tokenizer(texts, padding=padding, truncation=True, max_length=length, return_tensors="pt")
        self.unused_inputs = {"token_type_ids"} & made.keys() - set(self._takes)
        return {name: tensor for name, tensor in made.items() if name not in self.unused_inputs}

    def _pictures(self, count: int, random: np.random.Generator) -> Inputs:
        config = getattr(self._config, "vision_config", self._config)
        if self._images is not None:
            photos = list(random.integers(256, size=(count, 240, 320, 3), dtype=np.uint8))
            return dict(self._images(photos, return_tensors="pt"))
        size = getattr(config, "image_size", _IMAGE_SIZE)
        shape = count, getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)
        return {"pixel_values": torch.from_numpy(random.standard_normal(shape, "f4"))}

    def prose(self) -> list[int]:
        """Tokens on which to compare a generator's logits."""
        return list(range(1, 9)) if self.tokenizer is None else self.tokenizer(" ".join(SENTENCES)).input_ids
