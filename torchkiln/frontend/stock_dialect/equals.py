"""Stock ops that stand for those of ours which the dialect lacks, or has in another form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from torchkiln.frontend.stock_dialect import vocabulary_loss
from torchkiln.frontend.stock_dialect.numbers import kind_of, make, sizes_of, value_of

_FLOAT32 = 6  # as the dialect numbers dtypes


def equal_results(op: ir.Operation) -> list[ir.Value] | None:
    """For a torch.operator, or an op that stock tools do not lower; None if it stays."""
    name = op.attributes["name"].value if op.name == "torch.operator" else op.name
    operands, types = list(op.operands), [result.type for result in op.results]
    match name.removeprefix("torch."):
        case "torchkiln.checked":
            holds = make("torch.aten.all", "vtensor<[],i1>", operands[1])
            _assert(make("torch.aten.Bool.Tensor", "bool", holds), operands[2])
            return operands[:1]
        case "torchkiln.attention_gradients":
            return _attention_gradients(*operands)
        case "torchkiln.vocabulary_loss":
            return [vocabulary_loss.losses(*operands)]
        case "torchkiln.vocabulary_gradients":
            return vocabulary_loss.gradients(*operands)
        case "aten._assert_scalar" if kind_of(operands[0]) == "bool":
            _assert(*operands)
            return []
        case "aten._local_scalar_dense":
            read = {"int": "Int", "float": "Float", "bool": "Bool"}[kind_of(op.result)]
            return [make(f"torch.aten.{read}.Tensor", op.result.type, *operands)]
        case "higher_order.cond":
            return _branch(op.attributes["torchkiln.callees"], operands, types)
        case "higher_order.while_loop":
            return _loop(op.attributes["torchkiln.callees"], operands, types)
        case "aten.split_with_sizes" | "aten.split.Tensor" | "aten.unbind.int":
            pieces = make(name, "list<vtensor>", *operands)
            return list(ir.Operation.create("torch.prim.ListUnpack", types, [pieces]).results)
        case "aten.rsub.Tensor":
            return [make("torch.aten.sub.Tensor", types[0], operands[1], operands[0], operands[2])]
        case "aten._unsafe_index.Tensor":
            return [make("torch.aten.index.Tensor", types[0], *operands)]
        case "aten.grid_sampler_2d":
            return [make("torch.aten.grid_sampler", types[0], *operands)]
        case "aten.sort.stable":
            return list(ir.Operation.create("torch.aten.sort", types, [operands[0], *operands[2:]]).results)
        case "aten.squeeze.dims" if rank := len(sizes_of(operands[0])):
            axes = (_number(axis) % rank for axis in operands[1].owner.operands)
            ones = [value_of(axis) for axis in axes if sizes_of(operands[0])[axis] == "1"]
            return [make("torch.prims.squeeze", types[0], operands[0], _list("int", ones))]
        case "aten._prelu_kernel":
            is_positive = make("torch.aten.gt.Scalar", _flags_like(operands[0]), operands[0], value_of(0))
            scaled = make("torch.aten.mul.Tensor", types[0], *operands)
            return [make("torch.aten.where.self", types[0], is_positive, operands[0], scaled)]
        case "aten._native_batch_norm_legit_no_training" if not any(list(each.uses) for each in op.results[1:]):
            settings = value_of(False), *operands[5:], value_of(False)
            return [make("torch.aten.batch_norm", types[0], *operands[:5], *settings)] * len(types)
        case "aten.index_copy" | "aten.index_add" if sizes_of(operands[0]) and sizes_of(operands[2]):
            return [_index_put(*operands)]
    return None


def _flags_like(tensor: ir.Value) -> str:
    return f"vtensor<[{','.join(sizes_of(tensor))}],i1>"


def _number(constant: ir.Value) -> int:
    return constant.owner.attributes["value"].value


def _list(kind: str, items: Sequence[ir.Value]) -> ir.Value:
    return make("torch.prim.ListConstruct", f"list<{kind}>", *items)


def _index_put(
    x: ir.Value, axis: ir.Value, index: ir.Value, source: ir.Value, alpha: ir.Value | None = None
) -> ir.Value:
    indices = [*[make("torch.constant.none", "none")] * (_number(axis) % len(sizes_of(x))), index]
    source = source if alpha is None else make("torch.aten.mul.Scalar", source.type, source, alpha)
    operands = x, _list("optional<vtensor>", indices), source, value_of(alpha is not None)
    return make("torch.aten.index_put", x.type, *operands)


def _attention_gradients(
    gradient: ir.Value, query: ir.Value, key: ir.Value, value: ir.Value, *options: ir.Value
) -> list[ir.Value]:
    mask, causal, scale = options
    batch, heads, queries, features = sizes_of(query)
    key_heads, keys = sizes_of(key)[1:3]
    none = make("torch.constant.none", "none")

    def aten(name: str, last_sizes: Sequence[str], *operands: Any) -> ir.Value:
        sizes = ",".join([batch, heads, *last_sizes])
        return make(f"torch.aten.{name}", f"vtensor<[{sizes}],f32>", *map(value_of, operands))

    def turned(x: ir.Value) -> ir.Value:
        return aten("transpose.int", sizes_of(x)[:1:-1], x, 2, 3)

    def product(a: ir.Value, b: ir.Value) -> ir.Value:
        return aten("matmul", (sizes_of(a)[2], sizes_of(b)[3]), a, b)

    if (group := int(heads) // int(key_heads)) > 1:
        key, value = (aten("repeat_interleave.self_int", (keys, features), x, group, 1, none) for x in (key, value))
    pairs, scale = (queries, keys), value_of(int(features) ** -0.5) if kind_of(scale) == "none" else scale
    scores = aten("mul.Scalar", pairs, product(query, turned(key)), scale)
    if _number(causal):
        mask = aten("triu", pairs, aten("add.Scalar", pairs, scores, -math.inf, 1), 1)
    if kind_of(mask).endswith("i1>"):
        scores = aten("where.ScalarOther", pairs, mask, scores, -math.inf)
    elif kind_of(mask) != "none":
        scores = aten("add.Tensor", pairs, scores, mask, 1)
    weights = aten("_safe_softmax", pairs, scores, 3, none)
    of_scores = aten("_softmax_backward_data", pairs, product(gradient, turned(value)), weights, 3, _FLOAT32)
    of_scores = aten("mul.Scalar", pairs, of_scores, scale)
    return [product(of_scores, key), product(turned(of_scores), query), product(turned(weights), gradient)]


def _assert(holds: ir.Value, message: ir.Value) -> None:
    ir.Operation.create("torch.runtime.assert", [], [holds], {"message": message.owner.attributes["value"]})


def _call(callee: ir.Attribute, operands: Sequence[ir.Value], types: Sequence[ir.Type]) -> list[ir.Value]:
    return list(ir.Operation.create("func.call", list(types), list(operands), {"callee": callee}).results)


def _truth(value: ir.Value) -> ir.Value:
    return value if kind_of(value) == "bool" else make("torch.aten.Bool.Tensor", "bool", value)


def _branch(callees: Any, operands: Sequence[ir.Value], types: Sequence[ir.Type]) -> list[ir.Value]:
    made = ir.Operation.create("torch.prim.If", list(types), [_truth(operands[0])], regions=2)
    for region, callee in zip(made.regions, callees, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            ir.Operation.create("torch.prim.If.yield", [], _call(callee, operands[1:], types))
    return list(made.results)


def _loop(callees: Any, operands: Sequence[ir.Value], types: Sequence[ir.Type]) -> list[ir.Value]:
    (test, body), initial, captured = callees, operands[: len(types)], operands[len(types) :]

    def goes_on(carried: Sequence[ir.Value]) -> ir.Value:
        return _truth(_call(test, [*carried, *captured], [ir.Type.parse("!torch.vtensor<[],i1>")])[0])

    made = ir.Operation.create(
        "torch.prim.Loop", list(types), [value_of(2**63 - 1), goes_on(initial), *initial], regions=1
    )
    with ir.InsertionPoint(block := made.regions[0].blocks.append(ir.Type.parse("!torch.int"), *types)):
        results = _call(body, [*list(block.arguments)[1:], *captured], types)
        ir.Operation.create("torch.prim.Loop.condition", [], [goes_on(results), *results])
    return list(made.results)
