"""Takes a lowered module through IREE's compiler to an artifact."""

from __future__ import annotations

import contextlib
import functools
import mmap
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler import version as compiler_version

from torchkiln.common import collector
from torchkiln.common.cpus import DENORMAL_SWITCHES
from torchkiln.common.files import system_errors
from torchkiln.common.mlir_names import ALLOCATED, TUNED
from torchkiln.common.timing import timed
from torchkiln.common.withheld import LONGEST_BLANK, Withheld, marker, withholding
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compiling import denormals, phases, processes
from torchkiln.runtime_bridge.compiling.flags import compiler_flags
from torchkiln.runtime_bridge.compiling.processes import Worker
from torchkiln.runtime_bridge.files import bundle, seal
from torchkiln.runtime_bridge.metadata import Metadata, Target

IREE_VERSION: str = compiler_version.VERSION

_METADATA_FUNCTION = "torchkiln$metadata"  # IREE's tools pass over a name with a "$"

# With this, the lowering may send its kernels ahead in batches, and give host code that needs few of IREE's passes.
TakeKernels = Callable[[ir.Module], None]
Lowered = tuple[ir.Module, Metadata]


def warm_up() -> None:
    processes.warm_up(phases.__name__)


def compile_targets(
    lower: Callable[[Target, Path | None, TakeKernels | None], Lowered],
    targets: Sequence[Target],
    extra_flags: Sequence[str],
    stages: Path | None,
    cache: bool = False,
) -> Artifact:
    """An ordinary artifact for one target, and a bundle for several, each with a folder of its own in `stages`."""
    if len(targets) == 1:
        return compile_module(functools.partial(lower, targets[0], stages), targets[0], extra_flags, stages, cache)
    flags, modules = [bundle.SEPARATE_CONSTANTS_FLAG, *extra_flags], []
    for target in targets:
        own = stages and stages / re.sub(r"[^\w+-]", "_", target.name)
        modules.append(compile_module(functools.partial(lower, target, own), target, flags, own, cache).map_memory())
    return Artifact(bundle.join(modules), "the compiled model")


def compile_module(
    lower: Callable[[TakeKernels | None], Lowered],
    target: Target,
    extra_flags: Sequence[str] = (),
    stages: Path | None = None,
    cache: bool = False,
) -> Artifact:
    """Compiles what `lower` returns. IREE's own stages are written to the folder `stages`.

    With `cache`, the machine code of kernels is taken from the disk cache and added to it.
    """
    arguments = [str(stages or "-"), *compiler_flags(target, extra_flags)]
    with work_folder() as folder:
        source, output = folder / "input.mlirbc", folder / "output.vmfb"
        with Worker(phases.__name__, source, output, arguments, cache) as worker, collector.paused():
            with withholding() if stages is None else contextlib.nullcontext(Withheld()) as withheld:
                # What is shown, or steered by a flag, should go through IREE's whole pipeline.
                module, metadata = lower(None if stages or extra_flags else worker.take_kernels)
            _add_metadata(module, metadata)
            is_allocated = ALLOCATED in module.operation.attributes
            write_input(module, target, source)
            del module  # with the constants that it holds, before the compiler makes its own copy
            log = worker.finish()
        if extra_flags:  # they may ask for something to be printed
            sys.stderr.write(log)
        with timed("pack and write weights"):
            if is_allocated and sum(withheld.sizes) > LONGEST_BLANK:
                bundle.lengthen_constant(output, marker(0), *withheld.sizes)
            withheld.fill_in(output)
        with timed("checksums"), open(output, "rb+") as file, mmap.mmap(file.fileno(), 0) as data:
            seal.apply(data)
        return Artifact.open(output, "the compiled model")


@contextlib.contextmanager
def work_folder() -> Iterator[Path]:
    failure = "cannot run the compiler in the temporary folder, which TMPDIR names"
    with system_errors(failure), tempfile.TemporaryDirectory(prefix="torchkiln-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _add_metadata(module: ir.Module, metadata: Metadata) -> None:
    with module.context, ir.Location.unknown():
        attributes = {
            "sym_name": ir.StringAttr.get(_METADATA_FUNCTION),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get([], [])),
            "iree.reflection": ir.DictAttr.get({"torchkiln": ir.StringAttr.get(seal.blank(metadata.to_json()))}),
        }
        carrier = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))
        ir.Operation.create("func.return", ip=ir.InsertionPoint(carrier.regions[0].blocks.append()))


@timed("hand over")
def write_input(module: ir.Module, target: Target, path: Path) -> None:
    """Our own kernels keep denormal numbers. The worker is told how to make IREE's do so too."""
    attributes, switches = module.operation.attributes, DENORMAL_SWITCHES.get(target.architecture)
    if switches and TUNED not in attributes:
        with module.context:
            texts = switches.keep, switches.flush, switches.clobbered
            attributes[denormals.SWITCHES] = ir.ArrayAttr.get(list(map(ir.StringAttr.get, texts)))
    with open(path, "wb") as file:
        module.operation.write_bytecode(file)
