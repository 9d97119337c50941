"""Saved libraries, as programs in C and C++ build and call them."""

import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchkiln
from conformance.c_binding import WARNINGS, run, sources
from torchkiln import aot

HERE = Path(__file__).parent


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(50, 300), nn.Linear(300, 300), nn.ReLU())

    def forward(self, tokens):
        return self.layers(tokens)


class Tally(nn.Module):
    """Its state changes before a branch that depends on it, after which there is more to allocate."""

    def __init__(self):
        super().__init__()
        self.counts, self.calls = nn.Buffer(torch.zeros(40)), nn.Buffer(torch.tensor(0))

    def forward(self, x, row):
        picked = x[row]
        self.counts += 1
        self.calls += 1
        x += 2
        total = torch.cond(self.counts.sum() > 0, lambda c: c.sum(), lambda c: c.amax(), (self.counts,))
        return total, picked


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokens = tmp_path_factory.mktemp("c"), torch.randint(50, [200])
    exported = aot.export(Net().eval(), tokens, dynamic_shapes=({0: torch.export.Dim("rows", max=1000)},))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")  # It needs no C compiler.
        exported.save_library(folder / "net")
    expected = torchkiln.load(exported.compile())(tokens.numpy())
    (folder / "expected").write_bytes(tokens.numpy().tobytes() + expected.tobytes())
    aot.export(Tally().eval(), torch.zeros(40), torch.tensor([0])).save_library(folder / "tally")
    return folder


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_two_models_under_the_sanitizers(folder, sanitizers):
    wraps = [f"-Wl,--wrap={name}" for name in ("malloc", "calloc", "realloc", "pthread_create")]
    files = [HERE / "checks.c", *sources(folder / "net"), *sources(folder / "tally")]
    flags = [*WARNINGS, "-O1", "-g", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", *wraps]
    run("cc", *flags, "-I.", *files, "-pthread", "-lm", "-o", "checks", cwd=folder)
    # The sanitizers of GCC 12 cannot start with the widest address randomization.
    assert run("setarch", platform.machine(), "-R", "./checks", cwd=folder) == "done\n"
    assert not list(folder.glob("*.partial"))


def test_from_cpp_with_cmake(folder):
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(app CXX)\nadd_subdirectory(net)\nadd_subdirectory(tally)\n"
        "add_executable(app app.cpp)\ntarget_link_libraries(app net tally)\n"
    )
    (folder / "app.cpp").write_text("""
        #include <cstdio>
        #include "net/net.h"
        #include "tally.h"
        int main() {
          net_t *net;
          int64_t tokens[200];
          if (!fread(tokens, sizeof tokens, 1, fopen("expected", "rb"))) return 1;
          net_tensor_t x = {.data = tokens, .dtype = NET_INT64, .rank = 1, .shape = {200}}, y;
          if (net_open("net/net.weights", 2, &net) || net_main(net, &x, &y)) return 2;
          fwrite(y.data, 4, y.shape[0] * y.shape[1], fopen("actual", "wb"));
          tally_close(nullptr);
        }
    """)
    strict = "-Wall -Wextra -Wpedantic -Werror"
    options = [f"-DCMAKE_CXX_FLAGS=-std=c++20 {strict}", f"-DCMAKE_C_FLAGS={strict}", "-DCMAKE_BUILD_TYPE=Release"]
    run("cmake", "-B", "build", *options, cwd=folder)
    run("cmake", "--build", "build", cwd=folder)
    run("build/app", cwd=folder)
    assert (folder / "actual").read_bytes() == (folder / "expected").read_bytes()[200 * 8 :]


def test_the_plain_build_of_a_folder_that_has_been_moved(tmp_path):
    model, pixels = nn.Sequential(nn.Conv2d(3, 4, 16, 16), nn.Flatten()).eval(), torch.rand(1, 3, 224, 224)
    aot.export(model, pixels).save_library(tmp_path / "elsewhere" / "net")
    shutil.move(tmp_path / "elsewhere" / "net", tmp_path)
    pixels.numpy().tofile(tmp_path / "pixels")
    (tmp_path / "app.c").write_text("""
        #include <stdio.h>
        #include "net/net.h"
        static float pixels[3 * 224 * 224];
        int main(void) {
          if (!fread(pixels, sizeof pixels, 1, stdin)) return 1;
          net_t *net;
          const char *error = net_open("net/net.weights", /*threads*/ 2, &net);
          if (error) return 2;
          net_tensor_t x = {.data = pixels, .dtype = NET_FLOAT32, .rank = 4, .shape = {1, 3, 224, 224}}, y;
          error = net_main(net, &x, &y);
          if (error) return 3;
          fwrite(y.data, sizeof(float), y.shape[1], stdout);
          net_release(&y);
          net_close(net);
        }
    """)
    run("sh", "-c", "cc app.c net/*.c net/*.o -pthread -lm && ./a.out < pixels > scores", cwd=tmp_path)
    np.testing.assert_allclose(np.fromfile(tmp_path / "scores", np.float32), model(pixels)[0].detach(), atol=1e-5)
    assert all(str(tmp_path).encode() not in file.read_bytes() for file in (tmp_path / "net").iterdir())
