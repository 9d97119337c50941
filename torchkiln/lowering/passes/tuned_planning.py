"""Choosing each stored tensor's layout and kernel for one CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import cast

from torchkiln.common.cpus import Cpu
from torchkiln.common.panels import Panels
from torchkiln.lowering.ir.dtypes import DType
from torchkiln.lowering.ir.index import Size, Var, estimate, product, stride_of, total, variables_of
from torchkiln.lowering.ir.program import Block, Branch, Function
from torchkiln.lowering.ir.repeats import Repeated, built_once, first_of
from torchkiln.lowering.ir.rewrite import Rewriter, certain_children, has_floats, loads_in, replace_all, walk
from torchkiln.lowering.ir.routine import Routine, values_in
from torchkiln.lowering.ir.scalar import Scalar, local, loop_variables, reduction
from torchkiln.lowering.ir.steps import Buffer, Dispatch, Layout, Steps, Update
from torchkiln.lowering.ir.tensor import Computed, Constant, Node, Tensor, tensor_of
from torchkiln.lowering.ir.workgroups import in_workgroups, pieces_of, routine_cycles
from torchkiln.lowering.kernels import loops
from torchkiln.lowering.kernels.interface import Derived, KernelContext
from torchkiln.lowering.kernels.parts import reductions
from torchkiln.lowering.kernels.parts.output import Output
from torchkiln.lowering.kernels.parts.packing import ConstantView, strides_of
from torchkiln.lowering.passes.assembly import Assembly, Box, InBox, Versions, assembly_of
from torchkiln.lowering.passes.fusion import Fusion, is_plain, natural_order
from torchkiln.lowering.passes.planning import Constants, Planner
from torchkiln.lowering.passes.sensitivity import Sensitivity
from torchkiln.lowering.targets.denormals import keep_denormals

_SMALLEST_SHARED = 4096  # elements; a smaller matrix is cheaper to keep twice
_FEW_OUTPUTS = 16
_LONGEST_CHAIN = 512  # additions into one accumulator


def _kind(tensor: Computed) -> str:
    return tensor.origin.op.removeprefix("aten.") or "copy"


def _innermost(tensor: Computed, order: Sequence[int]) -> list[int]:
    return [axis for axis in order if tensor.shape[axis] != 1][-1:]


class TunedPlanner(Planner, KernelContext):
    def __init__(
        self, function: Function, fusion: Fusion, constants: Constants, cpu: Cpu, sensitivity: Sensitivity
    ) -> None:
        super().__init__(function, fusion, constants)
        self.cpu, self.sums_in_registers = cpu, math.prod(cpu.tiles[0]) * cpu.lanes
        self._sensitivity = sensitivity
        self._may_flush = False  # denormal numbers, in the products of the kernel that is being built
        self.shares_weights = constants.are_shared
        self._slots = {tensor: slot for slot, tensor in function.state_read.items()}
        self._common_axes: dict[tuple[int, Size], Var] = {}
        self._temporaries: dict[Hashable, Layout] = {}  # the shared ones that the current block may read
        self._assemblies: dict[Node | None, Assembly | None] = {}
        self._homes: dict[Computed, Assembly] = {}  # of parts
        self._versions = Versions()

    def share_packed_weights(self) -> None:
        """A matrix with several readers, such as a tied embedding, is stored as the first of them packs it."""
        for node in self.graph.nodes:
            if found := node in self.graph.kernels and self.graph.kernels[node].packed_weights(self):
                matrix, layout = found
                is_large = matrix.array.size >= _SMALLEST_SHARED and matrix not in self.constants.layouts
                others = self.constants.readers[matrix] - (node in self.fusion.readers[matrix])
                if is_large and others and (packed := layout()):
                    self.constants.layouts[matrix] = packed

    def packs_now(self, view: ConstantView, form: Hashable) -> bool:
        """The artifact gets one form of each constant, which is then mapped and shared between processes."""
        source, constants = view.key.source, self.constants
        if estimate(source.numel) < _SMALLEST_SHARED:
            return True
        if constants.are_shared:
            return False
        is_part = view.values.size < estimate(source.numel)
        is_first = constants.packed.setdefault(source, (view.key, form)) == (view.key, form)
        return is_first or is_part or source not in constants.layouts

    def lent_panels(self, value: Scalar, axes: Sequence[Var], width: int) -> Buffer | None:
        view = strides_of(value, axes)
        slot = self._slots.get(view.source) if view else None
        if view is None or slot is None or slot not in self.constants.lent or view.shape[0] < width:
            return None
        if math.prod(view.shape) < _SMALLEST_SHARED or min(view.steps) < 1:
            return None
        weight = self.constants.lent[slot]
        recipe = Panels(weight.key, view.start, view.steps, view.shape, width)
        if (buffer := self.constants.panels.get(recipe)) is None:
            buffer = self.constants.panels[recipe] = Buffer(recipe.packed_shape, view.source.dtype)
            buffer.parameter = weight._replace(key=recipe.key)
        return buffer

    def _block(self, block: Block, owner: Branch | None = None) -> Steps:
        outer, self._temporaries = self._temporaries, {}
        planned, self._temporaries = super()._block(block, owner), outer
        return planned

    def once(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        if key not in self.constants.derived:
            self.constants.derived[key] = make()
        return cast(Derived, self.constants.derived[key])

    def output(self, tensor: Computed, layout: Layout) -> Output:
        epilogue = self.fusion.epilogues.get(tensor)
        if epilogue is None:
            element = local(tensor.dtype)
            return Output(layout.at(tensor.position), element, element)
        element = local(epilogue.product.dtype)
        body = Rewriter({}, lambda value: element if value.detail is epilogue.product else value)
        moved = Rewriter(dict(zip(tensor.axes, epilogue.position, strict=True)))
        return Output(layout.at(epilogue.position), self.addressed(moved(body(self.resolved(tensor.body)))), element)

    def dispatch(
        self,
        routine: Routine,
        outputs: Sequence[Tensor],
        kind: str,
        flops: Size = 0,
        dtype: str = "float32",
        cycles: Size = 0,
    ) -> Dispatch:
        self.steps.append(step := self._dispatch(routine, outputs, kind, flops, dtype, cycles))
        self.constants.on_dispatch(step)
        return step

    def _dispatch(
        self, routine: Routine, outputs: Sequence[Tensor], kind: str, flops: Size, dtype: str, cycles: Size
    ) -> Dispatch:
        routine.origin, routine.outputs = self.origin, {**dict.fromkeys(outputs), **routine.outputs}
        is_part = any(buffer in self._versions.latest for buffer in outputs)
        written = 0 if is_part else total(buffer.numel for buffer in outputs)
        cycles += flops // (4 * self.cpu.lanes) + written // 4
        first, own = first_of(routine)
        may_flush = flops != 0 and self._may_flush

        def for_workers() -> Routine:
            shared = in_workgroups(first, cycles)
            keeps_denormals = not may_flush and any(map(has_floats, values_in(first.body)))
            return keep_denormals(shared, self.cpu) if keeps_denormals else shared

        if first is routine:
            shared = for_workers()
        else:
            shared = Repeated(self.once((first, cycles, may_flush), for_workers), own)
            shared.origin, shared.outputs = routine.origin, routine.outputs
        return self._versions.applied(Dispatch(shared, kind, flops, dtype, pieces_of(routine, cycles)))

    def copier(self, buffer: Buffer) -> Dispatch:
        target, (axes, position) = Buffer(buffer.dims, buffer.dtype), loop_variables(buffer.shape)
        routine, cycles = loops.schedule(axes, [target.stored(*position), buffer.stored(*position)], self.cpu.lanes)
        routine.outputs[target], routine.origin = None, buffer.origin
        return Dispatch(in_workgroups(routine, cycles + buffer.numel // 4), "copy", dtype=buffer.dtype.name)

    def fill(self, axes: Sequence[Var], place: Scalar, value: Scalar, kind: str) -> None:
        routine, cycles = self._scheduled(axes, [place, value])
        self.dispatch(routine, [tensor_of(place)], kind, dtype=value.dtype.name, cycles=cycles)

    def _scheduled(self, axes: Sequence[Var], stores: Sequence[Scalar]) -> tuple[Routine, Size]:
        def schedule() -> Routine:
            routine, routine_time = loops.schedule(axes, stores, self.cpu.lanes)
            routine.cycles = routine_time
            return routine

        routine = built_once(schedule, axes, stores)
        return routine, first_of(routine)[0].cycles

    def temporary(
        self, shape: Sequence[Size], dtype: DType, element: Callable[..., Scalar], kind: str, shared: bool = False
    ) -> Layout:
        if shared:  # On the same variables, equal elements are the same Scalar.
            common = [self._common_axes.setdefault(pair, Var(pair[1])) for pair in enumerate(shape)]
            key = *common, self.addressed(element(*(axis.index for axis in common)))
            if key not in self._temporaries:
                self._temporaries[key] = self.temporary(shape, dtype, element, kind)
            return self._temporaries[key]
        layout = Layout(Buffer(shape, dtype), tuple(range(len(shape))))
        axes, position = loop_variables(layout.buffer.dims)
        self.fill(axes, layout.at(position), self.addressed(element(*position)), kind)
        return layout

    def store(self, tensor: Computed) -> None:
        if tensor in self.fusion.between:
            self.layouts[tensor] = self.fusion.between[tensor].layout
        elif assembly := self._assembly(tensor):
            self._assemble(assembly)
        elif self._product_of(tensor) not in self.graph.kernels:
            self._store_by_loops(tensor)
        elif (home := self._home(tensor)) is None:
            self._run_kernel(tensor, self.output(tensor, self.allocate(tensor, self._kernel_order(tensor, tensor))))
        elif not self.fusion.sole_reader(tensor):  # Its other readers find it in its place too.
            self.layouts[tensor] = self._place_in(home, home.parts[tensor])
            self._run_kernel(tensor, self.output(tensor, self.layouts[tensor]))

    def _home(self, part: Computed) -> Assembly | None:
        for reader in sorted(filter(None, self.fusion.readers[part]), key=lambda reader: reader.serial):
            self._assembly(reader)
        return self._homes.get(part)

    def _product_of(self, tensor: Computed) -> Computed:
        return self.fusion.epilogues[tensor].product if tensor in self.fusion.epilogues else tensor

    def _run_kernel(self, tensor: Computed, output: Output) -> None:
        self.origin = (source := self._product_of(tensor)).origin
        self._may_flush = not self._needs_denormals(source)
        self.graph.kernels[source].build(self, output)
        self._may_flush = False

    def _needs_denormals(self, product: Computed) -> bool:
        """For its own readers, for those of a product that is joined to it, or for an operand that it computes."""
        kernel = self.graph.kernels[product]
        joined = [
            self._product_of(middle)
            for middle, each in self.fusion.between.items()
            if each is kernel and isinstance(middle, Computed)
        ]
        computed: list[Node] = [product]
        for node in computed:
            computed += (
                each for each in self.graph.operands[node] if each in self.fusion.inlined and each not in computed
            )
        return any(
            map(self._sensitivity.needs_denormals, [product, *joined])
        ) or not self._sensitivity.magnifiers.isdisjoint(computed[1:])

    def _kernel_order(self, tensor: Computed, whole: Computed) -> list[int]:
        """The layout of `whole`, into which a kernel writes `tensor`."""
        order = self.fusion.epilogues[tensor].order if tensor in self.fusion.epilogues else natural_order(tensor)
        moving = [axis for axis in order if tensor.shape[axis] != 1]
        return sorted(order) if whole in self.wanted_row_major and moving and moving[-1] == max(moving) else list(order)

    def _assembly(self, whole: Node | None) -> Assembly | None:
        if type(whole) is not Computed or self._product_of(whole) in self.graph.kernels or whole in self._replaces:
            return None
        orders = [list(whole.order)] if whole.order else []
        if whole in self.wanted_row_major or self._is_enlarged_to_a_result(whole):
            orders = [list(range(whole.rank))]

        def can_be_part(part: Computed, is_copied: bool) -> bool:
            has_kernel = self._product_of(part) in self.graph.kernels and part not in self.fusion.between
            if not has_kernel or part in self._homes or part in self.layouts or part.nesting != whole.nesting:
                return False
            others = self.fusion.readers[part] - {whole}
            if others and not (is_copied and all(self._reads_by_dispatch(each, part) for each in others)):
                return False
            orders.append(self._kernel_order(part, whole))
            return _innermost(whole, orders[-1]) == _innermost(whole, orders[0])

        if whole not in self._assemblies:
            assembly = self._assemblies[whole] = assembly_of(whole, self.resolved(whole.body), can_be_part)
            self._homes.update(dict.fromkeys(assembly.parts, assembly) if assembly else {})
        return self._assemblies[whole]

    def _reads_by_dispatch(self, reader: Node | None, part: Computed) -> bool:
        """As the host, a branch and an update of state do not."""
        return isinstance(reader, Computed) and reader not in self._replaces and reader.nesting == part.nesting

    def _place_in(self, assembly: Assembly, box: Box) -> Layout:
        if assembly.layout is None:
            whole, first = assembly.whole, next(iter(assembly.parts))
            assembly.layout = Layout(Buffer(whole.shape, whole.dtype), tuple(self._kernel_order(first, whole)))
            self._versions.latest[assembly.layout.buffer] = None
        return InBox(assembly.layout.buffer, assembly.layout.order, box)

    def _assemble(self, assembly: Assembly) -> None:
        whole = assembly.whole
        for part, box in [each for each in assembly.parts.items() if each[0] not in self.layouts]:
            output, epilogue = self.output(part, self._place_in(assembly, box)), self.fusion.epilogues.get(part)
            value, element = assembly.value_in(box, epilogue.position if epilogue else part.position), local(part.dtype)
            value = replace_all(value, {load: element for load in loads_in([value]) if tensor_of(load) is part})
            self._run_kernel(part, replace(output, value=replace_all(self.addressed(value), {element: output.value})))
        self.origin = whole.origin
        for box in assembly.rest:
            (axes, position), layout = loop_variables(box.shape), self._place_in(assembly, box)
            self.fill(axes, layout.at(position), self.addressed(assembly.value_in(box, position)), _kind(whole))
        finished = assembly.layout and self._versions.latest[assembly.layout.buffer]
        assert assembly.layout and finished
        self.layouts[whole] = Layout(finished, assembly.layout.order)

    def _store_by_loops(self, tensor: Computed) -> None:
        place = self.allocate(tensor, self._order(tensor)).at(tensor.position)
        value, kind = self.addressed(tensor.body), _kind(tensor)
        if old := self.replaceable_state(tensor):
            self.steps.append(Update(tensor.axes, {place: value}, {tensor_of(place): old}, tensor.origin))
        else:
            self.fill(tensor.axes, place, self._with_long_reductions_split(tensor.axes, value), kind)

    def schedule_update(self, update: Update) -> Dispatch:
        stores = [part for store in update.stores.items() for part in store]
        routine, cycles = loops.schedule(update.axes, stores, self.cpu.lanes, repeatable=False)
        self.origin, kind = update.origin, update.origin.op.removeprefix("aten.") or "copy"
        step = self._dispatch(routine, update.writes, kind, 0, stores[0].dtype.name, cycles)
        return replace(step, could_replace=update.replaces)

    def run(self, routine: Routine) -> None:
        kind = routine.origin.op.removeprefix("aten.")
        if is_plain(routine) and routine.body:
            placed, cycles = loops.schedule(routine.axes, values_in(routine.body), self.cpu.lanes)
            placed.outputs = routine.outputs
        else:
            placed, cycles = loops.with_vector_loops(routine, self.cpu.lanes), routine_cycles(routine)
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
            if moving <= load.variables and not isinstance(tensor_of(load), Constant)
        ]

        def order_of(load: Scalar) -> list[int]:
            indices = [load.sizes[axis] for axis in self.layout(tensor_of(load)).order]

            def rank(number: int) -> tuple[int, int]:
                axis = tensor.axes[number]
                place = next((i for i, index in enumerate(indices) if axis in variables_of(index)), -1)
                step = stride_of(indices[place], axis) if place >= 0 else 0
                return place, -abs(estimate(step)) if step is not None else 0

            return sorted(order, key=rank)

        if loads:
            order = order_of(
                max(loads, key=lambda x: (estimate(tensor_of(x).numel), not self.layout(tensor_of(x)).is_row_major))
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
            for_accuracy = terms // (_LONGEST_CHAIN if strided else _LONGEST_CHAIN * self.cpu.lanes * 4)
            may_grow = not used and not isinstance(product(inner.sizes), int)
            if (wanted := max(for_speed, for_accuracy, 8 * may_grow)) > 1 and (
                split := reductions.parts_of(inner, wanted)
            ):
                parts, partial = split
                every = [*parts, *used]
                layout = Layout(Buffer([axis.extent for axis in every], inner.dtype), tuple(range(len(every))))
                place = layout.at([0 if axis.extent == 1 else axis.index for axis in every])
                self.fill(every, place, partial, "partial reduction")
                replacements[inner] = reduction(inner.combiner, parts, [part.extent for part in parts], place)
        return replace_all(value, replacements) if replacements else value
