"""The buffer views in which callers give and get tensors."""

from __future__ import annotations

from iree.compiler import ir

from torchkiln.lowering.emit.builder import encoding, make, one, text, view_type
from torchkiln.lowering.emit.commands.memory import Place
from torchkiln.lowering.emit.commands.writer import CommandWriter
from torchkiln.lowering.ir import dtypes
from torchkiln.lowering.ir.steps import Buffer

_ROW_MAJOR = 1  # IREE's number for that encoding


def checked_shape(host: CommandWriter, view: ir.Value, buffer: Buffer, name: str) -> list[ir.Value]:
    """Refuses a view of another dtype or rank, or with other fixed sizes."""
    index, word = ir.IndexType.get(), host.math.type(dtypes.int32)
    shape = [
        host.index(size)
        if isinstance(size, int)
        else one("hal.buffer_view.dim", index, view, index=ir.IntegerAttr.get(index, axis))
        for axis, size in enumerate(buffer.dims)
    ]
    element = ir.TypeAttr.get(encoding(buffer.dims, buffer.dtype).value.element_type)
    layout = host.math.constant(_ROW_MAJOR, dtypes.int32).ir
    make(
        "hal.buffer_view.assert",
        [view, one("hal.element_type", word, type=element), layout, *shape],
        message=text(name),
    )
    return shape


def exported(host: CommandWriter, place: Place, seen: Buffer) -> ir.Value:
    resource, size = host.resource(place.memory), host.index(seen.bytes)
    if place.memory.size != seen.bytes:
        whole, offset = host.index(place.memory.size), host.index(place.offset)
        resource = one("stream.resource.subview", resource.type, resource, whole, offset, size)
    operands = resource, *host.dynamic_dims(seen), size
    return one("stream.tensor.export", view_type(), *operands, source_encoding=encoding(seen.dims, seen.dtype))
