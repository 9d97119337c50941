"""Finds the tests on data that only guard an error, such as `if not valid.all(): raise`. They become checks."""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType

FAILED = "the model's own check of its values fails"

_PASSES_ON_TRUTH = ("TO_BOOL", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "COPY")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_LEAVES = ("RETURN", "YIELD")
_MOST_INSTRUCTIONS = 400  # of a branch that words an error's message


def outcome_without_error(frame: FrameType) -> bool | None:
    """The outcome of the test that `frame` is making, if the other outcome can only lead to a `raise`."""
    return _outcome_without_error(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=1024)
def _outcome_without_error(code: CodeType, offset: int) -> bool | None:
    instructions = list(dis.get_instructions(code))
    places = {each.offset: place for place, each in enumerate(instructions)}
    place, is_negated = places.get(offset, len(instructions) - 1), False
    while instructions[place].opname in (*_PASSES_ON_TRUTH, "UNARY_NOT"):
        is_negated ^= instructions[place].opname == "UNARY_NOT"
        place += 1
    jump = instructions[place]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))):
        return None

    def only_raises(start: int) -> bool:
        pending, seen = [start], set()
        while pending:
            if (at := pending.pop()) in seen or (each := instructions[at]).opname in ("RAISE_VARARGS", "RERAISE"):
                continue
            seen.add(at)
            if at == place or each.opname.startswith(_LEAVES) or len(seen) > _MOST_INSTRUCTIONS:
                return False
            pending += [places[each.argval]] if each.opcode in dis.hasjrel else []
            pending += [] if each.opname in _ALWAYS_JUMPS else [at + 1]
        return True

    jumps_on = jump.opname.endswith("IF_TRUE") != is_negated
    raises_after_jump, raises_without = only_raises(places[jump.argval]), only_raises(place + 1)
    return None if raises_after_jump == raises_without else jumps_on == raises_without
