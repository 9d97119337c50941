"""Gets an ExportedProgram from a model, traces again where a trace shows that more has to be kept, and proves it."""

from __future__ import annotations

import contextlib
import functools
import linecache
import traceback
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from torchkiln.common.timing import timed
from torchkiln.errors import ExportError
from torchkiln.frontend import torch_internals, torch_patches
from torchkiln.frontend.capture import changes, containers, examples, failures, ready_programs, repeats, vision
from torchkiln.frontend.capture.attributes import AttributeState
from torchkiln.frontend.capture.builtins import SYMBOLIC_BUILTINS
from torchkiln.frontend.capture.entry import Entry, describe
from torchkiln.frontend.capture.known_values import KnownValues
from torchkiln.frontend.capture.size_tests import SizeTests
from torchkiln.frontend.capture.watcher import Watcher
from torchkiln.frontend.isolation import isolated
from torchkiln.frontend.proof.checks import HiddenStateError, Proof, RejectedExamplesError
from torchkiln.frontend.proof.orders import orders_that_matter
from torchkiln.frontend.proof.reference import EVIDENCE
from torchkiln.frontend.proof.running import Captured
from torchkiln.frontend.proof.sandbox import Sandbox
from torchkiln.frontend.torch_internals import pytree
from torchkiln.frontend.tracing import mutation, structure
from torchkiln.frontend.tracing.locations import is_users_file, warn
from torchkiln.frontend.tracing.registry import our_composites

__all__ = ["Siblings", "capture_program", "describe", "with_forward"]


@dataclass
class Siblings:
    """What the methods of one module know of each other."""

    state: dict[str, torch.Tensor] = field(default_factory=dict)
    proved: dict[Captured, bool] = field(default_factory=dict)  # with whether it assigns attributes


def with_forward(root: torch.nn.Module, method: Any) -> torch.nn.Module:
    """A module that has all of `root`'s members under their own names, and whose forward is `method`."""
    entry = Entry.method(root, method)
    return entry.as_module(entry.function)


@isolated()
def capture_program(
    model: Any,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    strict: bool,
    *,
    verify: bool = True,
    fix_values: bool = False,
    gradients: bool = False,
    siblings: Siblings | None = None,
) -> ExportedProgram:
    """With `gradients`, the first result is a loss, and the graph is to have the model's gradients too."""
    if isinstance(model, ExportedProgram):
        if args or kwargs or dynamic_shapes:
            raise ExportError("an ExportedProgram already has its arguments and shapes; give none with it")
        ready_programs.restore_guards(model)
        ready_programs.restore_least_sizes(model)
        return model
    entry = model if isinstance(model, Entry) else Entry.of(model)
    given = examples.checked(entry, args, kwargs)
    if lazy := [name for name, tensor in entry.root.named_parameters() if torch.nn.parameter.is_lazy(tensor)]:
        raise ExportError(f"{lazy[0]} has no shape yet; call the model once before exporting it")
    is_inference = any(each.is_inference() for each in entry.root.parameters())
    with torch.inference_mode() if is_inference else contextlib.nullcontext():
        capture = functools.partial(_Capture, entry, given, dynamic_shapes, verify, fix_values, gradients, siblings)
        program = capture().with_dynamo() if strict else None
        if program is None and verify and (layers := repeats.repeated_members(entry.root)):
            with contextlib.suppress(ExportError):  # Only a capture of every layer can say what is wrong.
                program = capture(layers).run()
        program = program or capture().run()
    parameters = entry.signature.parameters.values()
    program.graph_module.meta[structure.POSITIONAL] = [
        each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    return program


class _Capture:
    def __init__(
        self,
        entry: Entry,
        given: Any,
        dynamic_shapes: Any,
        verify: bool,
        fix_values: bool,
        gradients: bool,
        siblings: Siblings | None,
        repeated: set[torch.nn.Module] | None = None,
    ) -> None:
        self._entry, self._given, self._dynamic_shapes = entry, given, dynamic_shapes
        self._verify, self._gradients, self._siblings = verify, gradients, siblings
        self._may_fix_values, self._repeated = fix_values, repeated
        self._autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        self._sandbox = Sandbox(entry.root, entry.function)
        self._state = AttributeState(self._sandbox, dict(siblings.state) if siblings else {})
        # Each of these is dearer or narrower than going without, so it is turned on only once a trace has needed it.
        self._follows_autograd = gradients
        self._keeps_layout = self._reads_numbers = self._fixes_values = False
        self._hidden_builtins: list[tuple[dict[str, Any], tuple[str, ...]]] = []  # each with a module's globals

    def run(self) -> ExportedProgram:
        program = self._trace_until_settled()
        try:
            proof = self._prove(program)
        except HiddenStateError as refusal:
            if self._siblings or not self._state.guess_start(refusal.after):
                raise
            try:
                proof = self._prove(program := self._trace_until_settled(), is_guessed=True)
            except ExportError:
                proof = None
            if proof is None:
                raise refusal from None
        if cause := self._watcher.layout_read:
            tensors = [i for i, leaf in enumerate(pytree.tree_leaves(self._examples)) if isinstance(leaf, torch.Tensor)]
            guarded = [position for position in tensors if proof is None or proof.depends_on_layout(position)]
            program.graph_module.meta[structure.LAYOUT_READS] = dict.fromkeys(guarded, cause)
        for location in dict.fromkeys(self._sizes.taken_as_not_empty):
            warn(f"the export takes the branch at {location} for a tensor that is not empty, and a call fails if it is")
        return self._finished(program, proof)

    def with_dynamo(self) -> ExportedProgram | None:
        """None if Dynamo has dropped something: an assignment, or a `contiguous` before a change in place."""
        self._packed = examples.distinct(self._given, False, False)
        self._examples, self._shapes = examples.enlarged(self._entry, self._packed, self._dynamic_shapes, self._given)
        is_module = self._entry.function is self._entry.root and self._autocast is None
        try:
            program = self._export(self._entry.root if is_module else self._entry.as_module(self._autocasting()), True)
        except Exception as error:
            raise self._explained(error) from error
        if self._state.kept or _depends_on_memory(program):
            return None
        try:
            proof = self._prove(program)
        except ExportError:
            return None
        if proof and proof.changes and self._siblings:
            return None
        if proof and proof.evidence and proof.evidence.outcome and proof.evidence.outcome.changes_containers:
            return None
        self._sizes = SizeTests()
        self._sizes.doubt_all(program)
        return self._finished(program, proof)

    def _trace_until_settled(self) -> ExportedProgram:
        while True:
            try:
                program = self._trace()
            except ExportError:
                raise
            except Exception as error:
                if self._watcher.saw_gradients and not self._follows_autograd:
                    self._follows_autograd = True
                elif self._hides_builtins(error, "len"):
                    pass
                elif failures.needs_data(error) and not self._reads_numbers:
                    self._reads_numbers = True
                elif self._hides_builtins(error, "int", "float"):
                    pass
                elif failures.needs_data(error) and self._may_fix_values and not self._fixes_values:
                    self._fixes_values = True
                else:
                    raise self._explained(error) from error
                continue
            has_lost_layout = not self._keeps_layout and examples.layouts(self._packed) != examples.layouts(
                self._pack()
            )
            if has_lost_layout and (self._watcher.layout_read or _depends_on_memory(program)):
                self._keeps_layout = True
            elif not self._state.keep_assigned(program, even_unread=self._siblings is not None):
                return program

    def _hides_builtins(self, error: Exception, *names: str) -> bool:
        """Gives the code that has failed our forms of these from now on, unless it has them or does not call them."""
        scope = failures.scope_needing(error, *names)
        if scope is None or any(scope is each and names == hidden for each, hidden in self._hidden_builtins):
            return False
        self._hidden_builtins.append((scope, names))
        return True

    def _pack(self) -> Any:
        return containers.pack(self._given, keep_registered=self._dynamic_shapes is not None)

    def _trace(self) -> ExportedProgram:
        def forward(*args: Any, **kwargs: Any) -> Any:
            with self._watcher, self._sizes.watching():
                return self._state.traced(module, lambda: call(args, kwargs))

        def call(args: Any, kwargs: Any) -> Any:
            if not self._repeated or self._fixes_values:
                return changes.call_packed(self._autocasting(), args, kwargs)
            with repeats.Repeats(self._repeated, self._sandbox.now(), _users_line).copying():
                return changes.call_packed(self._autocasting(), args, kwargs)

        root = self._entry.root
        if isinstance(root, torch.fx.GraphModule) and self._entry.function is root and self._autocast is None:
            module = root  # torch.export carries the source lines of its nodes over.
        else:
            module = self._entry.as_module(forward)
            module.add_module(structure.ATTRIBUTES, self._state.holder(any(self._given)))
        originals = self._pack()
        self._packed = examples.distinct(originals, self._keeps_layout, self._follows_autograd and not self._gradients)
        self._examples, self._shapes = examples.enlarged(self._entry, self._packed, self._dynamic_shapes, originals)
        self._sizes = SizeTests()
        known = KnownValues(module, self._reads_numbers)
        self._watcher = Watcher(self._sandbox, known, self._sizes, self._follows_autograd)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_patches.recording_lines(_users_line))
            stack.enter_context(vision.without_branches())
            for scope, names in self._hidden_builtins:
                stack.enter_context(torch_patches.globals_added(scope, {x: SYMBOLIC_BUILTINS[x] for x in names}))
            if self._fixes_values:
                stack.enter_context(torch_internals.examples_followed())
            if module is not root:
                stack.enter_context(torch_patches.buffer_assignments_ignored())
            if self._follows_autograd:
                stack.enter_context(torch_patches.inference_mode_as_no_grad())
            return self._export(module, strict=False)

    def _autocasting(self) -> Any:
        """An autocast around the export leaves no trace in the graph, but one within the model does."""
        function, dtype = torch_internals.as_top_module(self._entry.function), self._autocast

        def call(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast("cpu", dtype, cache_enabled=False):
                return function(*args, **kwargs)

        return function if dtype is None else call

    @timed("capture")
    def _export(self, module: torch.nn.Module, strict: bool) -> ExportedProgram:
        with self._sandbox.undone(), torch.autocast("cpu", enabled=False), our_composites(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attributes? .*_flat_weights")  # RNNs refresh this list.
            warnings.filterwarnings("ignore", "While compiling, we found certain side effects")  # The proof decides.
            with (
                torch_patches.quiet_failures(),
                contextlib.nullcontext() if strict else torch_patches.code_written_once(),
            ):
                return torch.export.export(module, *self._examples, dynamic_shapes=self._shapes, strict=strict)

    def _explained(self, error: Exception) -> ExportError:
        self._refuse_misfit()
        return failures.explained(error, self._entry.root)

    def _refuse_misfit(self) -> None:
        failures.refuse_misfit(self._entry, self._sandbox, self._given, self._packed)

    @timed("proof")
    def _prove(self, program: ExportedProgram, is_guessed: bool = False) -> Proof | None:
        """None if it is not to be verified."""
        if any(map(failures.mixes_dtypes, program.graph.nodes)):
            self._refuse_misfit()
        if not self._verify:
            return None
        method = Captured(self._entry.call, program, self._examples, dict(self._state.kept), self._autocast)
        proof = Proof(self._sandbox, method, self._gradients)
        try:
            proof.check(is_guessed)
        except RejectedExamplesError:
            self._refuse_misfit()
            raise
        for other, assigns in self._siblings.proved.items() if self._siblings and proof.evidence else ():
            if assigns:
                proof.check_after(other)
            if proof.changes:
                Proof(self._sandbox, other, self._gradients).check_after(method)
        return proof if proof.evidence else None

    @timed("proof of small sizes and orders")
    def _finished(self, program: ExportedProgram, proof: Proof | None) -> ExportedProgram:
        self._sizes.exclude_small_sizes(program, proof)
        examples.tune_for_given_sizes(program, self._packed)
        evidence = proof.evidence if proof else None
        if evidence and self._siblings:  # The model may change before its methods are exported together.
            evidence = replace(evidence, outcome=None)
        program.graph_module.meta[EVIDENCE] = evidence
        if proof:
            program.graph_module.meta[structure.ORDERED] = orders_that_matter(proof, self._entry.signature)
        if self._siblings:
            self._siblings.state |= self._state.kept
            self._siblings.proved |= {proof.method: bool(proof.changes)} if proof else {}
        return program


def _depends_on_memory(program: ExportedProgram) -> bool:
    """Whether it might: it addresses storage, or changes an argument in place."""
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    names = set(program.graph_signature.user_inputs)
    arguments = mutation.storages_of(
        [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    )
    nodes = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
    return any(mutation.addresses_storage(node) or mutation.written_storages(node) & arguments for node in nodes)


def _users_line() -> str | None:
    """The innermost one within the trace, as a traceback has it."""
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if frame.f_code is _Capture._trace.__code__:
            break
        if is_users_file(file):
            return f'File "{file}", line {line}, in {frame.f_code.co_name}\n    {linecache.getline(file, line).strip()}'
    return None
