"""`save_library`: the names in the C source, and what becomes of a folder."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

from conformance.c_binding import Library, LibraryError
from torchkiln import aot
from torchkiln.cli.commands import commands
from torchkiln.errors import ArgumentError

HOSTILE = 'kiln_t */ #error "x"\n/* ??/\n%s %n \\ \u202e é {0}\\'


@pytest.fixture(scope="module")
def exported():
    return aot.export(nn.Linear(2, 2).eval(), torch.ones(2))


def test_names_from_the_model_stay_text(tmp_path):
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("kiln_é */ ??", torch.zeros(2))

    def add(model, batch):
        return model.get_buffer("kiln_é */ ??").add_(batch[HOSTILE]) + 0

    builder = aot.FxProgramsBuilder(Named().eval())
    for name in ("open", "open_", "größe", "t"):
        builder.export_program(add, args=({HOSTILE: torch.ones(2)},), name=name)
    aot.export(builder).save_library(tmp_path / "net")
    with Library(tmp_path / "net").open() as model:
        for count, function in enumerate(("open_", "open__", "gr__e", "t_"), 1):
            assert model.call(function, [np.ones(2, np.float32)])[0].tolist() == [count] * 2
        with pytest.raises(LibraryError) as refusal:
            model.call("t_", [np.ones(2)])
        assert f"batch[{HOSTILE!r}] has the wrong dtype" in str(refusal.value)
        model.save_checkpoint(tmp_path / "state")
        model.load_checkpoint(tmp_path / "state")
        assert model.read_state("kiln_é */ ??").tolist() == [4, 4]


def test_the_name_comes_from_the_folder(exported, tmp_path):
    exported.save_library(f"{tmp_path}/my-net.v2/")
    assert "my_net_v2_main(my_net_v2_t *model" in (tmp_path / "my-net.v2" / "my_net_v2.h").read_text()


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        ("2d", {}, "'2d' cannot name a C library.*name="),
        ("net", {"name": "a;b"}, "cannot name a C library"),
        ("size", {}, "belongs to C's own library"),
        ("net", {"target": ["x86-64-v3", "aarch64"]}, "one architecture"),
        ("net", {"precision": "f8"}, "precision must be"),
    ],
)
def test_a_refusal_writes_nothing(exported, tmp_path, folder, options, message):
    with pytest.raises(ArgumentError, match=message):
        exported.save_library(tmp_path / folder, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file", ["CMakeLists.txt", "net.c", "net.h", "net.weights"])
def test_a_users_own_file_is_not_replaced(exported, tmp_path, file):
    (tmp_path / file).write_text("mine")
    with pytest.raises(ArgumentError, match=f"would replace .*{file}"):
        exported.save_library(tmp_path, name="net")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(file, "mine")]


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x = nn.Linear(2, 3).eval(), torch.ones(2)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    result = CliRunner().invoke(commands, ["compile", "model.pt2", "--library", "net"], catch_exceptions=False)
    assert result.exit_code == 0 and "cc app.c net/*.c net/*.o" in result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt2", "net"]
    with Library(tmp_path / "net").open() as opened:
        np.testing.assert_allclose(opened.call("main", [x.numpy()])[0], model(x).detach(), atol=1e-6)
