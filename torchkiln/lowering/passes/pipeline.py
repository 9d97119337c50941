"""Every pass between the patterns and the emitter, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from torchkiln.common.cpus import Cpu
from torchkiln.lowering.ir.program import Function, Program
from torchkiln.lowering.ir.steps import Plan
from torchkiln.lowering.ir.tensor import Constant, Node
from torchkiln.lowering.kernels.choice import JOINED_KERNELS, KERNELS
from torchkiln.lowering.kernels.interface import Kernel
from torchkiln.lowering.passes import (
    attention,
    integer_products,
    overwrites,
    padding,
    preparation,
    rounding,
    scales,
    updates,
    verifier,
)
from torchkiln.lowering.passes.fusion import Fusion
from torchkiln.lowering.passes.graph import Graph
from torchkiln.lowering.passes.planning import Constants, Planner
from torchkiln.lowering.passes.portable_planning import PortablePlanner
from torchkiln.lowering.passes.sensitivity import Sensitivity
from torchkiln.lowering.passes.tuned_planning import TunedPlanner
from torchkiln.lowering.targets.run_dots import RunDot


@dataclass
class Lowering:
    """One method on its way through the passes. Without a `cpu`, it becomes portable linalg."""

    program: Program
    function: Function
    cpu: Cpu | None
    constants: Constants
    graph: Graph = field(init=False)
    skips_padding: bool = False
    sensitivity: Sensitivity | None = None
    fusion: Fusion | None = None
    planner: Planner | None = None
    plan: Plan | None = None

    def __post_init__(self) -> None:
        self.read_graph()

    def read_graph(self) -> None:
        self.graph = Graph(self.function.block)


def recognise_integer_products(method: Lowering) -> None:
    if integer_products.recognise(method.graph):
        method.read_graph()


def recognise_attention(method: Lowering) -> None:
    if attention.recognise(method.graph):
        method.read_graph()


def skip_padding(method: Lowering, is_last_chance: bool = False) -> None:
    function, cpu = method.function, method.cpu
    if cpu and not function.state_written and padding.skip_padding(method.graph, function.block, cpu, is_last_chance):
        method.read_graph()
        method.skips_padding = True


def skip_padding_of_recognised_attention(method: Lowering) -> None:
    if not method.skips_padding:
        skip_padding(method, is_last_chance=True)


def round_activations(method: Lowering) -> None:
    is_wanted = method.program.may_round_activations and method.cpu and RunDot.of(method.cpu, 8)
    if is_wanted and rounding.round_activations(method.graph):
        method.read_graph()


def move_scales_into_weights(method: Lowering) -> None:
    if method.cpu and not method.cpu.bfloat16_dot and scales.move_scales(method.graph):
        method.read_graph()


def find_sensitive_products(method: Lowering) -> None:
    if method.cpu:
        method.sensitivity = Sensitivity(method.graph, method.function.block.results)


def choose_kernels(method: Lowering) -> None:
    def kernel_for(node: Node) -> Kernel | None:
        is_exact = method.sensitivity and method.sensitivity.needs_exact_sums(node)
        kinds = (kind for kind in KERNELS if kind.keeps_exact_zeros or not is_exact)
        return next(filter(None, (kind.match(node, cpu) for kind in kinds if cpu)), None)

    if cpu := method.cpu:
        method.graph = Graph(method.function.block, kernel_for)


def fuse(method: Lowering) -> None:
    method.fusion = Fusion(method.graph, nest_loops=method.cpu is not None)
    method.constants.readers.update(
        {node: len(readers) for node, readers in method.fusion.readers.items() if isinstance(node, Constant)}
    )
    for kind in JOINED_KERNELS:
        if method.cpu:
            method.fusion.join_kernels(kind, method.cpu)


def share_packed_weights(method: Lowering) -> None:
    assert method.fusion
    parts = method.function, method.fusion, method.constants
    method.planner = (
        TunedPlanner(*parts, method.cpu, method.sensitivity)
        if method.cpu and method.sensitivity
        else PortablePlanner(*parts)
    )
    method.planner.share_packed_weights()


def plan(method: Lowering) -> None:
    assert method.planner
    method.plan = method.planner.plan()


def join_updates(method: Lowering) -> None:
    if method.plan and isinstance(method.planner, TunedPlanner):
        updates.join_updates(method.plan, method.planner.schedule_update)


def prepare_at_load(method: Lowering) -> None:
    assert method.plan
    preparation.prepare_at_load(method.plan)


def settle_overwrites(method: Lowering) -> None:
    assert method.plan and method.planner
    overwrites.settle(method.plan, method.planner.copier, method.program.state_is_a_cache)


def verify(method: Lowering) -> None:
    assert method.plan
    verifier.verify(method.plan, method.program.state_is_a_cache)


PASSES: tuple[Callable[[Lowering], None], ...] = (
    skip_padding,
    recognise_integer_products,
    recognise_attention,
    skip_padding_of_recognised_attention,
    round_activations,
    move_scales_into_weights,
    find_sensitive_products,
    choose_kernels,
    fuse,
    share_packed_weights,
    plan,
    join_updates,
    prepare_at_load,
    settle_overwrites,
    verify,
)
