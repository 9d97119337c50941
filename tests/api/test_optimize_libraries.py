"""`torchkiln.optimize`, used through the libraries whose models it stands in for."""

import numpy as np
import pytest
import torch
import transformers

import torchkiln
from tests.api.tiny_models import WORDS, save_bert
from tests.support import assert_same

TEXTS = ["the cat sat", "a dog", "the dog sat on a mat and the cat ran", "cat"]


@pytest.fixture
def products():
    """The products and convolutions that PyTorch itself runs in a function."""

    def run(function):
        with torch.profiler.profile() as profile:
            result = function()
        return result, {event.name for event in profile.events()} & {"aten::linear", "aten::conv2d", "aten::matmul"}

    return run


def test_sentence_transformer(tmp_path, capsys, products):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(save_bert(tmp_path, transformers.BertModel))
    fast = torchkiln.optimize(model)
    np.testing.assert_allclose(fast.encode(TEXTS[0]), model.encode(TEXTS[0]), atol=1e-5)
    vectors, in_eager = products(lambda: fast.encode(TEXTS, batch_size=3))
    np.testing.assert_allclose(vectors, model.encode(TEXTS, batch_size=3), atol=1e-5)
    assert not in_eager and capsys.readouterr().err.count("torchkiln: compiling") == 1


def test_cross_encoder_and_pipeline(tmp_path, monkeypatch):
    library = pytest.importorskip("sentence_transformers")
    monkeypatch.setenv("TORCHKILN_CACHE_MB", "64")
    monkeypatch.setenv("TORCHKILN_CACHE_DIR", str(tmp_path / "cache"))
    folder = save_bert(tmp_path, transformers.BertForSequenceClassification)
    model, pairs = library.CrossEncoder(folder), [(WORDS[5], text) for text in TEXTS]
    np.testing.assert_allclose(torchkiln.optimize(model).predict(pairs), model.predict(pairs), atol=1e-5)

    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    ours, theirs = (
        transformers.pipeline("text-classification", model=each, tokenizer=folder)(TEXTS)
        for each in (torchkiln.optimize(model), model)
    )
    assert ours == [{"label": each["label"], "score": pytest.approx(each["score"], abs=1e-5)} for each in theirs]


def test_diffusers_pipeline(products):
    diffusers = pytest.importorskip("diffusers")
    small = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=8,
        attention_head_dim=2,
        **small,
    ).eval()
    vae = diffusers.AutoencoderKL(mid_block_add_attention=False, **small).eval()
    prompts = {"prompt_embeds": torch.randn(1, 5, 8), "negative_prompt_embeds": torch.randn(1, 5, 8)}

    def paint(unet, vae):
        scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
        pipeline = diffusers.StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False)
        generator = torch.Generator().manual_seed(0)
        return pipeline(**prompts, num_inference_steps=2, generator=generator, output_type="pt").images

    fast = torchkiln.optimize(unet), torchkiln.optimize(vae)
    # Guidance multiplies each step's rounding by 7.5.
    assert_same(paint(*fast), paint(unet, vae), atol=1e-4)
    assert not products(lambda: paint(*fast))[1]
