"""Runs Arm's int8, bf16 and 4-bit kernels under qemu-user: python -m conformance.neon_dots"""

from __future__ import annotations

import torch

from conformance import quantized_cases as cases
from conformance.neon import run_on_arm
from torchkiln.common.cpus import cpu_for

DOT, MATRIX = "aarch64:neoverse-n1", "aarch64:neoverse-v1"


def main() -> None:
    model, inputs = cases.integer_layers()
    for name, target in (("sdot", DOT), ("smmla", MATRIX)):
        torch.testing.assert_close(run_on_arm(model, [inputs], len(inputs), target), model(inputs), rtol=0, atol=0)
        print(f"int8 with {name}: equals eager", flush=True)
        narrow, x = cases.NarrowLayers(), torch.randn(37, 96)
        results = run_on_arm(narrow, [x], len(narrow(x)), target, cases.export_rounding)
        cases.assert_close_to_rounded(results, narrow, x, cpu_for("aarch64", {"dotprod"}))
        print(f"narrow weights with {name}: match eager on rounded activations", flush=True)
    floats, arguments = cases.Floats().eval(), cases.float_arguments()
    for name, target in (("bfdot", f"{MATRIX}:-i8mm"), ("bfmmla", MATRIX)):
        actual = run_on_arm(floats, arguments, len(arguments), target, precision="bf16")
        torch.testing.assert_close(actual, cases.with_rounded_factors(floats, arguments), rtol=1e-4, atol=1e-5)
        print(f"bf16 with {name}: matches eager on rounded factors", flush=True)


if __name__ == "__main__":
    main()
