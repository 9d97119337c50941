"""Measures the machine's peak rate of f32 multiply-adds, with a kernel that does nothing else."""

from __future__ import annotations

import functools
import time

import numpy as np
from iree.compiler import ir

from torchkiln.common.cpus import cpu_for
from torchkiln.common.signature import Method, Signature, TensorSpec
from torchkiln.runtime_bridge.artifact import Artifact
from torchkiln.runtime_bridge.compiling import driver, targets
from torchkiln.runtime_bridge.execution.calling import Caller
from torchkiln.runtime_bridge.execution.placement import Placement
from torchkiln.runtime_bridge.metadata import Metadata

_BASELINE_TILE = (12, 4)  # chains and lanes, for a CPU that has no tuned kernels
# A try takes about a millisecond, so that on a busy machine some run undisturbed.
_STEPS, _TRIES = 10_000, 100
_GROUPS_PER_THREAD = 32

# Each row of the vector is a register. Together they are enough independent chains to hide the multiplier's latency.
_KERNEL = """
stream.executable private @peak {
  stream.executable.export public @chains workgroups(%n: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %n, %one, %one : index, index, index
  }
  builtin.module {
    func.func @chains(%in: !stream.binding, %n: index, %out: !stream.binding)
        attributes {translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %steps = arith.constant STEPS : index
      %x = stream.binding.subspan %in[%c0] : !stream.binding -> memref<?xTILExf32>{%n}
      %y = stream.binding.subspan %out[%c0] : !stream.binding -> memref<?xTILExf32>{%n}
      %row = stream.dispatch.workgroup.id[0] : index
      %pad = arith.constant 0.0 : f32
      %start = vector.transfer_read %x[%row, %c0, %c0], %pad {in_bounds = [true, true]}
          : memref<?xTILExf32>, vector<TILExf32>
      %half = arith.constant dense<0.5> : vector<TILExf32>
      %end = scf.for %i = %c0 to %steps step %c1 iter_args(%sum = %start) -> (vector<TILExf32>) {
        %next = vector.fma %sum, %half, %half : vector<TILExf32>
        scf.yield %next : vector<TILExf32>
      }
      vector.transfer_write %end, %y[%row, %c0, %c0] {in_bounds = [true, true]}
          : vector<TILExf32>, memref<?xTILExf32>
      return
    }
  }
}
func.func @main(%x: tensor<?xTILExf32>) -> tensor<?xTILExf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xTILExf32>
  %y = flow.dispatch @peak::@chains[%n](%x, %n) : (tensor<?xTILExf32>{%n}, index) -> tensor<?xTILExf32>{%n}
  return %y : tensor<?xTILExf32>
}
"""


@functools.cache
def _compiled() -> tuple[Artifact, tuple[int, int]]:
    target = targets.resolve_target("host")
    cpu = cpu_for(target.architecture, set(target.features))
    tile = (cpu.peak_chains, cpu.lanes) if cpu else _BASELINE_TILE
    spec, tree = TensorSpec("x", "float32", ("n", *tile)), {"kind": "tensor", "index": 0}
    signature = Signature((Method("main", {"x": tree}, 1, (spec,), tree, (spec,)),))
    text = _KERNEL.replace("TILE", "x".join(map(str, tile))).replace("STEPS", str(_STEPS))
    module = ir.Module.parse(text, ir.Context())
    return driver.compile_module(lambda _: (module, Metadata(signature, target, driver.IREE_VERSION)), target), tile


def measure_peak(threads: int) -> float:
    """GFLOP/s, the best of several tries."""
    artifact, tile = _compiled()
    caller = Caller(artifact.metadata.signature.methods[0], Placement(artifact, threads, {}))
    rows = np.ones((threads * _GROUPS_PER_THREAD, *tile), np.float32)
    times = []
    for _ in range(_TRIES):
        start = time.perf_counter()
        caller.call_flat([rows])
        times.append(time.perf_counter() - start)
    return 2 * rows.size * _STEPS / min(times) / 1e9
