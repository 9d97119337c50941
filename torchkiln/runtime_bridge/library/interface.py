"""What a library's header says about its model."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from torchkiln.common.signature import Method, Size, TensorSpec
from torchkiln.common.size_expressions import linear_form, symbols_in
from torchkiln.common.training import ACCUMULATE
from torchkiln.runtime_bridge.generation.description import KEY
from torchkiln.runtime_bridge.library import c_text
from torchkiln.runtime_bridge.metadata import Metadata
from torchkiln.runtime_bridge.tensors import describe_spec

LARGEST_SIZE = 2**62


def methods_of(metadata: Metadata) -> list[Method]:
    """A trainer's sums of gradients are kept by the Python runtime, so a library cannot accumulate."""
    return [each for each in metadata.signature.methods if not each.parts or each.name != ACCUMULATE]


def changing_slots(metadata: Metadata) -> list[int]:
    read_only = {weight.slot for weight in metadata.external if weight.read_only}
    return [slot for slot in range(len(metadata.signature.state)) if slot not in read_only]


def function_names(metadata: Metadata, taken: Collection[str]) -> dict[str, str]:
    """Each method's function. Names that C can spell come first, and one that is taken gets underscores."""
    names: dict[str, str] = {}
    for method in sorted(methods_of(metadata), key=lambda each: not re.fullmatch(r"\w+", each.name, re.ASCII)):
        name = "kiln_" + re.sub(r"\W", "_", method.name, flags=re.ASCII)
        while name in taken or name in names.values():
            name += "_"
        names[method.name] = name
    return names


def bounds(size: Size, method: Method | None) -> tuple[int, int]:
    """The least and the greatest value. The compiled code checks the relations between sizes."""
    if isinstance(size, int):
        return size, size
    if method is None or (form := linear_form(size)) is None:
        return 0, LARGEST_SIZE
    symbol, factor, offset = form
    low, high = method.ranges.get(symbol, (0, None))
    return max(low * factor + offset, 0), LARGEST_SIZE if high is None else min(high * factor + offset, LARGEST_SIZE)


def described(spec: TensorSpec, method: Method | None) -> str:
    """Such as "float32[batch, 3], with batch from 1 to 8"."""
    limits, ranges = [], method.ranges if method else {}
    for symbol in sorted(set().union(*map(symbols_in, spec.shape))):
        low, high = ranges.get(symbol, (0, None))
        if high is not None or low:
            limits.append(f"{symbol} at least {low}" if high is None else f"{symbol} from {low} to {high}")
    return describe_spec(spec) + ", with " * bool(limits) + " and ".join(limits)


def prototype(function: str) -> str:
    return f"const char *{function}(kiln_t *model, const kiln_tensor_t *inputs, kiln_tensor_t *results)"


def _method_lines(method: Method) -> Iterator[str]:
    yield f"The method {method.name}."
    layouts = {guard.input for guard in method.layouts}
    for place, spec in enumerate(method.inputs):
        notes = ["; the model changes it in place"] * (place in method.mutated_inputs)
        notes += ["; the model sees it with the strides of the export's example"] * (place in layouts)
        yield f"  inputs[{place}]: {spec.name}, {described(spec, method)}{''.join(notes)}"
    for place, spec in enumerate(method.outputs):
        yield f"  results[{place}]: {spec.name}, {describe_spec(spec)}"
    yield from (f"  It has no {kind}, so that array may be NULL." for kind in _empty_arrays(method))
    yield from (f"  The sizes must meet {guard}." for guard in method.guards)


def _empty_arrays(method: Method) -> list[str]:
    return [kind for kind, specs in (("inputs", method.inputs), ("results", method.outputs)) if not specs]


def _generator_constants(metadata: Metadata) -> Iterator[str]:
    about = metadata.extras[KEY]
    stops = about["defaults"].get("eos_token_id")
    stops = [] if stops is None else [stops] if isinstance(stops, int) else stops
    sizes = {name: about[name] for name in ("max_length", "max_batch", "vocabulary")}
    sizes["longest_step"] = about.get("longest_step") or about["max_length"]
    yield c_text.comment(
        "The generator's columns and rows of cache, its number of logits, the most tokens that a step takes of a row, "
        "and the tokens that end a text, followed by -1."
    )
    yield from (f"#define KILN_{name.upper()} {int(size)}\n" for name, size in sizes.items())
    yield f"#define KILN_STOP_TOKENS {{{', '.join(str(int(token)) for token in [*stops, -1])}}}\n"


def declarations(metadata: Metadata, functions: dict[str, str]) -> str:
    parts = []
    for method in methods_of(metadata):
        name = functions[method.name]
        parts.append(f"{c_text.comment(*_method_lines(method))}{prototype(name)};\n")
    if KEY in metadata.extras:
        parts.append("".join(_generator_constants(metadata)))
    state = [metadata.signature.state[slot] for slot in changing_slots(metadata)]
    lines = [f"  {' or '.join((entry.spec.name, *entry.aliases))}: {describe_spec(entry.spec)}" for entry in state]
    parts.append(c_text.comment("The state:" if state else "The model has no state.", *lines))
    return "\n".join(parts)
