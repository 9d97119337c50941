"""The host code that lays out its own memory and orders its own commands."""

import itertools
import random

import iree.runtime as rt
import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from conformance.c_binding import Twins
from tests.support import assert_matches_eager
from torchkiln import aot
from torchkiln.lowering.emit.commands.memory import lay_out
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.index import Symbol, map_atoms
from torchkiln.lowering.ir.steps import Buffer
from torchkiln.runtime_bridge.files import bundle


def _value(size, given):
    def of_symbol(atom):
        if isinstance(atom, Symbol):
            return given[atom] if atom in given else max(_value(atom.formula, given), 0)

    return map_atoms(size, of_symbol)


@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_are_needed_together_never_overlap(seed):
    pick, (a, b) = random.Random(seed), (Symbol(), Symbol())
    sizes = [1, 3, 16, 197, 4096, a.index, b.index, a.index + 1, (b.index + 1) // 2]
    needed = {}
    for start in sorted(pick.choices(range(40), k=120)):
        buffer = Buffer(pick.choices(sizes, k=pick.randint(0, 3)), pick.choice([dtypes.uint8, dtypes.float32]))
        needed[buffer] = range(start, start + pick.randint(1, 6))
    places = lay_out("transient", needed)
    for given in ({a: 0, b: 5}, {a: 1, b: 1}, {a: 7, b: 130}):
        starts = {buffer: _value(place.offset, given) for buffer, place in places.items()}
        ends = {buffer: start + _value(buffer.bytes, given) for buffer, start in starts.items()}
        assert not any(start % 64 for start in starts.values())
        assert max(ends.values()) <= _value(next(iter(places.values())).memory.size, given)
        for first, second in itertools.combinations(needed, 2):
            if set(needed[first]) & set(needed[second]):
                assert ends[first] <= starts[second] or ends[second] <= starts[first]


def test_a_chain_of_layers_needs_room_for_only_two_of_its_tensors():
    batch = Symbol().index
    places = lay_out("transient", {Buffer([batch, 256], dtypes.float32): range(n, n + 2) for n in range(30)})
    assert {_value(place.memory.size, {next(iter(batch.terms))[0]: 5}) for place in places.values()} == {2 * 5 * 1024}


class Tangled(nn.Module):
    """Its results are state, constants, arguments, branches' values and each other. It reads sizes from data."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.turns = nn.Buffer(torch.rand(70)), nn.Buffer(torch.rand(70)), nn.Buffer(torch.tensor(0))
        self.table, self.nothing = nn.Buffer(torch.rand(70)), nn.Buffer(torch.zeros(0, 3))

    def forward(self, x):
        old, early = self.a.clone(), x.sin().cumsum(1)
        chosen = torch.cond(x.sum() > 0, lambda x, a: a + x.sum(0), lambda x, a: a.clone(), (x, self.a))
        _, grown = torch.while_loop(
            lambda count, _: count < self.turns,
            lambda count, value: (count + 1, value.index_add(0, torch.arange(3), early[0, :3])),
            (torch.tensor(0), self.b),
        )
        self.a.copy_(grown), self.b.copy_(chosen), self.turns.add_(1)
        kept = early[x > 0]
        return old, chosen, self.b, self.table, x, kept, kept, early.flip(0), self.nothing, x[:0]


def test_results_and_state_stay_apart_across_branches_loops_and_reads(tmp_path):
    calls = [(torch.randn(rows, 70) + shift,) for rows, shift in ((4, 1), (2, -1), (9, 1), (3, -9))]
    shapes = ({0: Dim("rows", min=2)},)
    assert_matches_eager(Tangled(), *calls[0], more_args=calls[1:], dynamic_shapes=shapes, atol=1e-4)
    with Twins(aot.export(Tangled(), *calls[0], dynamic_shapes=shapes), tmp_path / "net") as twins:
        assert all(twins.check("main", *call) for call in calls)


def _in_plain_iree(data):
    context = rt.SystemContext(config=(config := rt.Config("local-sync")))
    context.add_vm_module(rt.VmModule.copy_buffer(config.vm_instance, bytes(data)))
    return context.modules.module, config.device


def test_state_that_plain_iree_has_read_or_written_is_the_callers_own():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(70))

        def forward(self, x):
            self.total += x

    module, device = _in_plain_iree(aot.export(Counts(), torch.ones(70)).compile().map_memory())
    module["state$write.0"](0, given := rt.asdevicearray(device, np.full(70, 2, np.float32)))
    read = module["state$read.0"](0)
    module.main(np.ones(70, np.float32))
    assert [each.to_host()[-1] for each in (given, read, module["state$read.0"](0))] == [2, 2, 3]
    with pytest.raises(ValueError, match="mismatch"):
        module["state$write.0"](0, np.ones(3, np.float32))


def test_hundreds_of_slots_change_in_one_batch():
    class Many(nn.Module):
        def __init__(self):
            super().__init__()
            for number in range(300):
                self.register_buffer(f"slot{number}", torch.full([3], float(number % 7)))

        def forward(self, x):
            for buffer in self.buffers():
                buffer.add_(x)
            return self.slot299 + self.slot7

    assert_matches_eager(Many(), torch.ones(3), more_args=[(torch.randn(3),)])


def test_weights_are_copied_where_plain_iree_cannot_map_them():
    model, x = nn.Linear(700, 700), torch.randn(3, 700)
    module = bundle._Module(aot.export(model, x).compile().map_memory())
    shifted, offsets = b"", []
    for constant in module.constants.values():
        is_weights = len(constant) > model.weight.nbytes
        shifted += bytes(-len(shifted) % 64 + 16 * is_weights)
        offsets.append(len(shifted))
        shifted += constant
    shifted += bytes(64)
    plain, _ = _in_plain_iree(module.relocated(offsets).ljust(module.relocated_size, b"\0") + shifted)
    np.testing.assert_allclose(plain.main(x.numpy()).to_host(), model(x).detach(), atol=1e-5)
