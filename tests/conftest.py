import os

import pytest
import torch

os.environ["TORCHKILN_CACHE_MB"] = "0"
pytest.register_assert_rewrite("tests.support", "conformance.comparing")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
