"""Takes state's initial values out of a lowered module, and names them as IREE parameters instead."""

from __future__ import annotations

from collections.abc import Mapping

from iree.compiler import ir

from torchkiln.common.signature import state_key


def _quoted(text: str) -> str:
    """Escaped twice, because IREE prints this attribute without escaping, and the module is printed once."""
    return str(ir.StringAttr.get(str(ir.StringAttr.get(text))[1:-1]))


def externalize(module: ir.Module, slots: Mapping[int, tuple[str, str, bool]]) -> None:
    """`slots` gives a parameter's scope and key, and whether it is never written and so can be used in place."""
    by_name = {op.attributes["sym_name"].value: op for op in module.body.operations if "sym_name" in op.attributes}
    with module.context:
        for slot, (scope, key, read_only) in slots.items():
            attributes = by_name[state_key(slot)].attributes
            name = "::".join(_quoted(part) for part in ([scope, key] if scope else [key]))
            attributes["initial_value"] = ir.Attribute.parse(f"#flow.parameter.named<{name}> : {attributes['type']}")
            if read_only:
                del attributes["is_mutable"]
                by_name[f"state.get.{slot}"].erase()
                by_name[f"state.set.{slot}"].erase()
