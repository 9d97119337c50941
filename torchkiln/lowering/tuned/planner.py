"""Choosing each stored tensor's layout and kernel for one CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from torchkiln.lowering.fusion import Recipe, is_plain, natural_order
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, Var, estimate, product, stride_of, total, variables_of
from torchkiln.lowering.ir.rewrite import Rewriter, certain_children, loads_in, walk
from torchkiln.lowering.ir.routine import Routine, values_in
from torchkiln.lowering.ir.scalar import Scalar, loop_variables, reduction
from torchkiln.lowering.ir.steps import Buffer, Dispatch, Layout
from torchkiln.lowering.ir.tensor import Computed, Constant, Node, current_origin
from torchkiln.lowering.plan import Planner
from torchkiln.lowering.tuned import loops, reductions
from torchkiln.lowering.tuned.attention import FusedAttention
from torchkiln.lowering.tuned.bottleneck import Bottleneck
from torchkiln.lowering.tuned.depthwise import Depthwise
from torchkiln.lowering.tuned.gemm import Gemm
from torchkiln.lowering.tuned.integer_depthwise import IntegerDepthwise
from torchkiln.lowering.tuned.machine import Machine
from torchkiln.lowering.tuned.narrow import Bfloat16Gemm, IntegerGemm
from torchkiln.lowering.tuned.output import Output
from torchkiln.lowering.tuned.tied import share_panels
from torchkiln.lowering.tuned.weight_only import WeightOnlyGemm
from torchkiln.lowering.tuned.winograd import Winograd
from torchkiln.lowering.workgroups import in_workgroups, routine_cycles

# The first that takes a product gets it.
_RECIPES: tuple[Any, ...] = (
    FusedAttention,
    IntegerDepthwise,
    IntegerGemm,
    Depthwise,
    WeightOnlyGemm,
    Bfloat16Gemm,
    Winograd,
    Gemm,
)
_FEW_OUTPUTS = 16
_LONGEST_CHAIN = 512  # additions into one accumulator


class TunedPlanner(Planner):
    nest_loops = True

    def __init__(self, machine: Machine, precision: str) -> None:
        super().__init__()
        self.machine, self.precision = machine, precision
        self._derived: dict[Any, Any] = {}

    def recipe_for(self, node: Node) -> Any:
        return next(filter(None, (recipe.match(node, self.machine) for recipe in _RECIPES)), None)

    def prepare(self) -> None:
        share_panels(self)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Shares what is derived from a constant among all that need it."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def dispatch(
        self,
        routine: Routine,
        outputs: Sequence[Buffer],
        kind: str,
        flops: Size = 0,
        dtype: str = "float32",
        cycles: Size = 0,
    ) -> Dispatch:
        """Runs `routine`, whose positions may be fine. `cycles` is its time beyond the `flops` and the writing."""
        routine.outputs = {**dict.fromkeys(outputs), **routine.outputs}
        written = total(buffer.numel for buffer in outputs)
        cycles += flops // (4 * self.machine.lanes) + written // 4
        self.steps.append(step := Dispatch(in_workgroups(routine, cycles), kind, flops, dtype))
        return step

    def copier(self, buffer: Buffer) -> Dispatch:
        target, (axes, position) = Buffer(buffer.dims, buffer.dtype), loop_variables(buffer.shape)
        routine, cycles = loops.schedule(axes, [target.stored(*position), buffer.stored(*position)], self.machine.lanes)
        routine.outputs[target], routine.origin = None, buffer.origin
        return Dispatch(in_workgroups(routine, cycles + buffer.numel // 4), "copy", dtype=buffer.dtype.name)

    def fill(self, axes: Sequence[Var], place: Scalar, value: Scalar, kind: str) -> None:
        """Stores `value`, which is on buffers, at each position."""
        routine, cycles = loops.schedule(axes, [place, value], self.machine.lanes)
        self.dispatch(routine, [place.detail], kind, dtype=value.dtype.name, cycles=cycles)

    def temporary(self, shape: Sequence[Size], dtype: DType, element: Callable[..., Scalar], kind: str) -> Layout:
        """A new row-major buffer of `element(*position)`."""
        layout = Layout(Buffer(shape, dtype), tuple(range(len(shape))))
        axes, position = loop_variables(layout.buffer.dims)
        self.fill(axes, layout.at(position), self.addressed(element(*position)), kind)
        return layout

    def store(self, tensor: Computed) -> None:
        epilogue = self.fusion.epilogues.get(tensor)
        source = epilogue.product if epilogue else tensor
        if bottleneck := Bottleneck.match(self, tensor):
            self.layouts[tensor] = cast(Layout, bottleneck)
            self.fusion.recipes[bottleneck.depthwise.product] = cast(Recipe, bottleneck)
            return
        recipe: Any = self.fusion.recipes.get(source)
        if recipe is None:
            self._store_by_loops(tensor)
            return
        order = epilogue.order if epilogue else natural_order(tensor)
        moving = [axis for axis in order if tensor.shape[axis] != 1]
        if tensor in self.wanted_row_major and moving and moving[-1] == max(moving):
            order = sorted(order)
        current_origin.set(source.origin)
        recipe.build(self, Output.of(self, tensor, self.allocate(tensor, order), epilogue))

    def _store_by_loops(self, tensor: Computed) -> None:
        place = self.allocate(tensor, self._order(tensor)).at(tensor.position)
        value, kind = self.addressed(tensor.body), tensor.origin.op.removeprefix("aten.") or "copy"
        if old := self.replaceable_state(tensor):
            routine, cycles = loops.schedule(tensor.axes, [place, value], self.machine.lanes, repeatable=False)
            self.dispatch(routine, [place.detail], kind, dtype=value.dtype.name, cycles=cycles).could_replace = old
        else:
            self.fill(tensor.axes, place, self._with_long_reductions_split(tensor.axes, value), kind)

    def run(self, routine: Routine) -> None:
        kind = routine.origin.op.removeprefix("aten.")
        if is_plain(routine) and routine.body:
            placed, cycles = loops.schedule(routine.axes, values_in(routine.body), self.machine.lanes)
            placed.outputs = routine.outputs
        else:
            placed, cycles = loops.with_vector_loops(routine, self.machine.lanes), routine_cycles(routine)
        self.dispatch(placed, [], kind, cycles=cycles)

    def _is_enlarged_to_a_result(self, tensor: Computed) -> bool:
        """If so, it is cheaper to transpose it than the result."""
        reader = self.fusion.sole_reader(tensor)
        if reader not in self.wanted_row_major or type(reader) is not Computed or reader in self.fusion.epilogues:
            return False
        sizes = list(zip(map(estimate, tensor.shape), map(estimate, reader.shape), strict=False))
        is_like = reader.rank == tensor.rank and all(old > 1 or new == 1 for old, new in sizes)
        return is_like and estimate(reader.numel) >= 4 * estimate(tensor.numel)

    def _order(self, tensor: Computed) -> list[int]:
        """The layout of the largest operand, so that one layout is carried through the graph."""
        order = list(range(tensor.rank))
        if tensor in self.wanted_row_major or self._is_enlarged_to_a_result(tensor):
            return order
        if tensor.order:
            return list(tensor.order)
        moving = {axis for axis in tensor.axes if axis.extent != 1}
        loads = [
            load
            for load in loads_in([self.resolved(tensor.body)])
            if moving <= load.variables and not isinstance(load.detail, Constant)
        ]

        def order_of(load: Scalar) -> list[int]:
            indices = [load.sizes[axis] for axis in self.layout(load.detail).order]

            def rank(number: int) -> tuple[int, int]:
                axis = tensor.axes[number]
                place = next((i for i, index in enumerate(indices) if axis in variables_of(index)), -1)
                step = stride_of(indices[place], axis) if place >= 0 else 0
                return place, -abs(estimate(step)) if step is not None else 0

            return sorted(order, key=rank)

        if loads:
            order = order_of(
                max(loads, key=lambda x: (estimate(x.detail.numel), not self.layout(x.detail).is_row_major))
            )
        return order

    def _with_long_reductions_split(self, axes: Sequence[Var], value: Scalar) -> Scalar:
        """Few long reductions would use few cores, and lose accuracy; their parts get a kernel first."""
        (value,) = reductions.in_memory_order([value])
        replacements = {}
        for inner in walk([value], lambda v: [] if v.binds else certain_children(v)):
            if not reductions.is_rectangular(inner):
                continue
            used = [axis for axis in axes if axis in inner.variables]
            used.sort(key=lambda axis: -reductions.distance(inner, axis))
            outputs = estimate(product(axis.extent for axis in used))
            strided = bool(used) and reductions.distance(inner, used[-1]) == 1
            tasks = outputs // estimate(used[-1].extent) if strided else outputs
            terms = estimate(product(inner.sizes))
            for_speed = 64 // max(tasks, 1) if tasks < _FEW_OUTPUTS and terms * outputs >= 1 << 16 else 1
            for_accuracy = terms // (_LONGEST_CHAIN if strided else _LONGEST_CHAIN * self.machine.lanes * 4)
            may_grow = not used and not isinstance(product(inner.sizes), int)
            if (wanted := max(for_speed, for_accuracy, 8 * may_grow)) > 1 and (
                split := reductions.parts_of(inner, wanted)
            ):
                parts, partial = split
                every = [*parts, *used]
                layout = Layout(Buffer([axis.extent for axis in every], inner.dtype), tuple(range(len(every))))
                place = layout.at([0 if axis.extent == 1 else axis.index for axis in every])
                self.fill(every, place, partial, "partial reduction")
                replacements[inner] = reduction(inner.detail, parts, [part.extent for part in parts], place)
        rewrite = Rewriter({}, lambda same: same)
        rewrite.done.update(replacements)
        return rewrite(value) if replacements else value
