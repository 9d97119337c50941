"""The examples in C, on this machine and, under QEMU, on Arm."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from conformance.c_binding import WARNINGS, run, sources
from conformance.tiny_models import tiny_llama

EXAMPLES = Path(__file__).parents[2] / "examples" / "c"
_LACKS_ARM_TOOLS = not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64"))
_NEEDS_ARM_TOOLS = pytest.mark.skipif(_LACKS_ARM_TOOLS, reason="install qemu-user and gcc-aarch64-linux-gnu")


@pytest.fixture(params=["host", pytest.param("aarch64", marks=[pytest.mark.long, _NEEDS_ARM_TOOLS])])
def build(request, tmp_path, monkeypatch):
    """Runs an example's script, builds its program, and gives the command that starts that."""
    monkeypatch.chdir(tmp_path)
    is_arm = request.param == "aarch64"

    def build(example, library, *arguments):
        script = runpy.run_path(str(EXAMPLES / f"{example}.py"))
        script["main"]([*arguments, "--target", request.param])
        compiler = ["aarch64-linux-gnu-gcc", "-static"] if is_arm else ["cc"]
        run(*compiler, *WARNINGS, "-I.", EXAMPLES / f"{example}.c", *sources(Path(library)), "-pthread", "-lm")
        return script, ["qemu-aarch64"] * is_arm + ["./a.out"]

    return build


def test_classifying_a_picture(build):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32], depths=[1], layer_type="basic", num_labels=9
    )
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained("model")
    script, command = build("classify", "classifier", "--model", "model")
    pixels = torch.randint(256, (37, 50, 3), dtype=torch.uint8)
    Path("picture.ppm").write_bytes(b"P6\n50 37\n255\n" + pixels.numpy().tobytes())
    chances, labels = zip(*map(str.split, run(*command, "picture.ppm").splitlines()))
    expected, classes = script["Classifier"](model)(pixels)
    assert list(labels) == [f"LABEL_{number}" for number in classes.tolist()]
    np.testing.assert_allclose(list(map(float, chances)), expected.detach(), atol=1e-4)


def test_training_on_the_device(build):
    _, command = build("train_digits", "digits")
    *_, accuracy = run(*command, 3).splitlines()
    assert float(re.findall(r"[\d.]+", accuracy)[0]) > 95
    assert run(*command, 0).strip() == accuracy  # from the checkpoint


def test_generating(build):
    model, prompt = tiny_llama(), [5, 6, 7, 5, 6]
    model.save_pretrained("model")
    _, command = build("generate", "writer", "--model", "model")
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :].tolist()
    assert len(expected) > 3 and list(map(int, run(*command, 20, *prompt).split())) == expected
