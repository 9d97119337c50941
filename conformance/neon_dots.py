"""Runs Arm's sdot and bfdot kernels under qemu-user: python -m conformance.neon_dots"""

from __future__ import annotations

import torch

from conformance.neon import run_on_arm
from conformance.quantized_cases import Floats, float_arguments, integer_layers, with_rounded_factors


def main() -> None:
    model, inputs = integer_layers()
    actual = run_on_arm(model, [inputs], len(inputs), "aarch64:neoverse-n1")
    torch.testing.assert_close(actual, model(inputs), rtol=0, atol=0)
    print("sdot: equals eager", flush=True)
    floats, arguments = Floats().eval(), float_arguments()
    actual = run_on_arm(floats, arguments, len(arguments), "aarch64:neoverse-v1:-sve", precision="bf16")
    torch.testing.assert_close(actual, with_rounded_factors(floats, arguments), rtol=1e-4, atol=1e-5)
    print("bfdot: matches eager on rounded factors")


if __name__ == "__main__":
    main()
