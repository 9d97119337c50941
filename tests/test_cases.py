"""The models that the compiler exists for, and small ones that are easy to compile wrongly."""

import contextlib

import pytest

from tests.cases import core_cases, hard_cases, program_cases
from tests.support import assert_matches_eager
from torchkiln.errors import ArgumentError, ExportError

CASES = core_cases.CASES | hard_cases.CASES | program_cases.CASES
REFUSALS = {
    "strided_windows_of_channels_last_call": (ArgumentError, "layout in memory"),
    "smoother_starts_from_first_frame": (ExportError, "assigning to average"),
    "own_branch_for_an_empty_batch": (ArgumentError, "at least 1"),
}


@pytest.mark.filterwarnings("ignore:.*training mode", "ignore:Using padding='same'", "ignore:.*holds only")
@pytest.mark.parametrize("name", CASES)
def test_case_matches_eager(name):
    case = CASES[name]()
    with pytest.raises(REFUSALS[name][0], match=REFUSALS[name][1]) if name in REFUSALS else contextlib.nullcontext():
        assert_matches_eager(
            case["model"],
            *case["args"],
            dynamic_shapes=case.get("dynamic_shapes"),
            more_args=case.get("more_args", ()),
            atol=case.get("slack"),
            portable=name != "resnet18_as_constructed" and name not in program_cases.CASES,
        )
