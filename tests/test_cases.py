"""The models that the compiler exists for, and small ones that are easy to compile wrongly."""

import pytest

from tests.cases import core_cases, hard_cases
from tests.support import assert_matches_eager

CASES = core_cases.CASES | hard_cases.CASES


@pytest.mark.filterwarnings("ignore:.*training mode", "ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_case_matches_eager(name):
    case = CASES[name]()
    assert_matches_eager(
        case["model"],
        *case["args"],
        dynamic_shapes=case.get("dynamic_shapes"),
        more_args=case.get("more_args", ()),
        atol=case.get("slack"),
        portable=name != "resnet18_as_constructed",
    )
