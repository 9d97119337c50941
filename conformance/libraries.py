"""`torchkiln.optimize` under the libraries that it serves: `python -m conformance.libraries [NAME]`."""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import numpy as np
import torch
import torchvision
import transformers

import torchkiln
from conformance.comparing import assert_same
from conformance.eager_products import with_eager_products
from conformance.tiny_models import PROMPTS, TEXTS, TOKENS, save_bert, tiny_llama


def assert_generates_alike(fast: Any, model: Any, *args: Any, **settings: Any) -> None:
    results = []
    for each in (fast, model):
        torch.manual_seed(1)
        results.append(each.generate(*args, **settings))
    assert_same(*results)


def cross_encoder_and_pipeline() -> None:
    from sentence_transformers import CrossEncoder

    with tempfile.TemporaryDirectory() as folder:
        save_bert(folder, transformers.BertForSequenceClassification)
        model, pairs = CrossEncoder(folder), [("the cat", text) for text in TEXTS]
        np.testing.assert_allclose(torchkiln.optimize(model).predict(pairs), model.predict(pairs), atol=1e-5)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        ours, theirs = (
            transformers.pipeline("text-classification", model=each, tokenizer=folder)(TEXTS)
            for each in (torchkiln.optimize(model), model)
        )
    assert_same(ours, theirs)


def diffusers_pipeline() -> None:
    import diffusers

    small = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DConditionModel(8, cross_attention_dim=8, attention_head_dim=2, **blocks, **small).eval()
    vae = diffusers.AutoencoderKL(mid_block_add_attention=False, **small).eval()
    prompts = {"prompt_embeds": torch.randn(1, 5, 8), "negative_prompt_embeds": torch.randn(1, 5, 8)}

    def paint(unet: Any, vae: Any) -> torch.Tensor:
        scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
        pipeline = diffusers.StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False)
        generator = torch.Generator().manual_seed(0)
        return pipeline(**prompts, num_inference_steps=2, generator=generator, output_type="pt").images

    fast = torchkiln.optimize(unet), torchkiln.optimize(vae)
    assert_same(paint(*fast), paint(unet, vae), atol=1e-4)  # Guidance multiplies each step's rounding by 7.5.
    assert not with_eager_products(lambda: paint(*fast))[1]


def returned_cache() -> None:
    model = tiny_llama()
    settings = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (each.generate(**PROMPTS, **settings) for each in (torchkiln.optimize(model), model))
    assert_same((ours.sequences, ours.logits), (theirs.sequences, theirs.logits), atol=1e-4)  # logits near 10
    assert_same(ours.cache.layers[0].keys, theirs.cache.layers[0].keys)


def encoder_decoder() -> None:
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1, "initializer_factor": 3.0}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes, **TOKENS)
    model = transformers.T5ForConditionalGeneration(config).eval()
    fast = torchkiln.optimize(model)
    assert_generates_alike(fast, model, **PROMPTS, max_new_tokens=8, num_beams=2, no_repeat_ngram_size=2)
    assert_generates_alike(fast, model, PROMPTS["input_ids"][:1, :3], max_new_tokens=8, do_sample=True)


def _check_detector(name: str, shapes: list[tuple[int, int]], **settings: Any) -> None:
    """The whole stock model, with COCO's 91 classes and random weights."""
    model = torchvision.models.get_model(name, weights_backbone=None, **settings).eval()
    # As they are made, some give one score everywhere, and leave the order to rounding. Others stay small: those before
    # an exponential, which would magnify rounding to a part of a pixel, and before a sigmoid, which would tie at 1.
    small = "bbox", "regression_head.conv", "classification_head.cls_logits"
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Conv2d) and not any(part in path for part in small):
            torch.nn.init.kaiming_normal_(module.weight, a=0.5)
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
    with torch.no_grad():  # Without statistics, activations would shrink to nothing or grow without bound.
        model([torch.rand(3, *shapes[0]) for _ in range(4 if name.startswith("ssd") else 1)])
    fast = torchkiln.optimize(model.eval())
    for shape in shapes:
        images = [torch.rand(3, *shape)]
        with torch.no_grad():
            (ours,), (theirs,) = fast(images), model(images)
        assert len(theirs["scores"].unique()) > 10, "too few detections to tell anything"
        # Scores that are closer than rounding may swap places, so detections are matched to a tenth of a pixel and
        # 1e-4 of a score. Where such a swap crosses a top-k's cut or decides a suppression, one detection is another.
        rows = [
            torch.cat([each["boxes"], each["labels"][:, None], each["scores"][:, None] * 1e3], 1).double()
            for each in (ours, theirs)
        ]
        assert rows[0].shape == rows[1].shape and (torch.cdist(*rows).amin(0) > 0.1).sum() <= 2


def ssdlite() -> None:
    _check_detector("ssdlite320_mobilenet_v3_large", [(480, 640), (500, 333)])


def retinanet() -> None:
    _check_detector("retinanet_resnet50_fpn", [(480, 640), (500, 333), (360, 640)], score_thresh=0.02)


def faster_rcnn() -> None:
    _check_detector("fasterrcnn_resnet50_fpn", [(480, 640), (500, 333), (360, 640)], box_score_thresh=0.01)


_ALL = cross_encoder_and_pipeline, diffusers_pipeline, returned_cache, encoder_decoder, ssdlite, retinanet, faster_rcnn
CHECKS = {each.__name__: each for each in _ALL}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=CHECKS)
    name = parser.parse_args().name
    for each in [name] if name else CHECKS:
        torch.manual_seed(0)
        CHECKS[each]()
        print(f"{each}: the same as eager", flush=True)


if __name__ == "__main__":
    main()
