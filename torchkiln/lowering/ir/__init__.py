"""The lazy graph that patterns build and passes read, and the steps that it is planned into."""

import torchkiln.lowering.ir.scalar  # noqa: F401  (gives Index its comparisons)
