"""What a model sees of its arguments besides their tensors' values, and what it does to them."""

import copy
import dataclasses
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import torchkiln
from tests.support import assert_same, compiled
from torchkiln import aot

A, B, C = torch.zeros(2), torch.ones(2), torch.full([2], 2.0)


def test_another_order_of_keys_is_refused_only_where_it_matters():
    def middle(features):
        return list(features.values())[1]

    run = compiled(middle, {"a": A, "b": A.clone(), "c": A.clone()})
    assert_same(run({"a": A, "b": B, "c": C}), B)
    with pytest.raises(torchkiln.ArgumentError, match=r"features: .*order of its keys.*\['a', 'b', 'c'\]"):
        run({"b": B, "a": A, "c": C})

    def by_key(features):
        return {name: x * 2 for name, x in features.items()}, features["a"] - features["b"]

    assert_same(compiled(by_key, {"a": A, "b": B})({"b": C, "a": B})[1], B - C)


def test_another_order_of_keywords_is_refused_only_where_it_matters():
    def join(scale, **features):
        return torch.cat(list(features.values())) * scale

    run = compiled(join, kwargs={"scale": C[0], "user": A, "item": B})
    assert_same(run(user=A, item=B, scale=C[0]), join(C[0], user=A, item=B))
    with pytest.raises(torchkiln.ArgumentError, match="order of its keywords, which was user, item"):
        run(C[0], item=B, user=A)
    assert_same(compiled(lambda **x: x["a"] - x["b"], kwargs={"a": A, "b": B})(b=C, a=B), B - C)


@dataclasses.dataclass
class Carried:
    hidden: torch.Tensor
    history: list


def _step(x, state, carried):
    state["h"], state["previous"] = state["h"] + x, state["h"]
    carried.hidden = carried.hidden * 2 + state["h"]
    carried.history.append(x.sin())
    del carried.history[0]
    return state["h"] * 2


@pytest.mark.parametrize("strict", [False, True])
def test_changes_to_containers_reach_the_caller(strict):
    def start():
        return {"h": A.clone(), "previous": A.clone()}, Carried(B.clone(), [A.clone(), B.clone()])

    if strict:
        torch.export.register_dataclass(Carried, serialized_type_name="Carried")
    ours, theirs = start(), start()
    run = compiled(_step, C, *ours, strict_export=strict)
    for x in (C, B, C):
        history, old = ours[1].history, ours[0]["h"]
        assert_same(run(x, *ours), _step(x, *theirs))
        assert_same((ours[0], vars(ours[1])), (theirs[0], vars(theirs[1])))
        assert ours[1].history is history and ours[0]["previous"] is old


def test_a_container_that_cannot_take_its_change_refuses_the_call():
    def remember(x, state):
        state.last = x + getattr(state, "last", state.first)

    run, state = compiled(remember, B, types.SimpleNamespace(first=A)), types.SimpleNamespace(first=C.numpy())
    run(B.numpy(), state)
    np.testing.assert_array_equal(state.last, [3, 3])
    with pytest.raises(torchkiln.ArgumentError, match="state: it had no 'last' at export"):
        run(B, state)
    with pytest.raises(torchkiln.ArgumentError, match="a tuple cannot be changed"):
        compiled(lambda xs: xs.append(xs[0] + 1), [A])((A,))


def test_an_object_without_tensors_must_keep_its_settings():
    class Settings:
        scale = 1

    settings = Settings()
    settings.scale = 2
    run = compiled(lambda x, settings: x * settings.scale, B, settings)
    assert_same(run(B, settings), C)
    settings.scale = 3
    with pytest.raises(torchkiln.ArgumentError, match="settings: .*other contents"):
        run(B, settings)


def test_a_dynamic_cache_grows():
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval().requires_grad_(False), torch.tensor([[3, 4, 5]])

    def step(tokens, cache):
        return model(tokens, past_key_values=cache).logits

    ours, theirs = transformers.DynamicCache(config=config), transformers.DynamicCache(config=config)
    first = compiled(step, prompt, ours)
    assert ours.get_seq_length() == 0
    assert_same(first(prompt, ours), step(prompt, theirs))
    with pytest.raises(torchkiln.ArgumentError, match="cache"):
        first(prompt, ours)

    example, shapes = copy.deepcopy(ours), torch.export.ShapesCollection()
    shapes[example.layers[0].keys] = shapes[example.layers[0].values] = {2: torch.export.Dim.DYNAMIC}
    later = compiled(step, prompt[:, :1], example, dynamic_shapes=shapes)
    for token in prompt.T:
        assert_same(later(token[None], ours), step(token[None], theirs))
    assert_same(ours.layers[0].keys, theirs.layers[0].keys)


def test_a_training_step_takes_a_label_out_of_its_batch_but_stores_nothing():
    class Popping(nn.Linear):
        def forward(self, batch):
            return (super().forward(batch["x"]) - batch.pop("label")).square().mean()

    class Storing(nn.Linear):
        def forward(self, batch):
            batch["scores"] = super().forward(batch["x"])
            return batch["scores"].sum()

    def export(model):
        optimizer = torch.optim.SGD(model.parameters())
        return aot.export_training(model, {"x": B, "label": A}, optimizer=optimizer, evaluate=False)

    model, batch = Popping(2, 2), {"x": C, "label": B}
    assert_same(torchkiln.load(export(model).compile()).step(batch), model({"x": C, "label": B}).detach())
    assert list(batch) == ["x"]
    with pytest.raises(torchkiln.ExportError, match=r"stores a tensor in batch\['scores'\]"):
        export(Storing(2, 2))


def test_a_gradient_is_never_left_out():
    run, x = compiled(lambda x, y: (x * 3, x.argmax(), y.add_(x)), B, A.clone()), B.clone().requires_grad_()
    result, index, _ = run(x, changed := A.clone())
    assert not index.requires_grad
    for loss in (x.sum() + result.mul_(2).sum(), x.sum() + changed.sum()):
        with pytest.raises(torchkiln.ExecutionError, match="gradient cannot pass.*argument x"):
            loss.backward()
    with torch.no_grad():
        assert not run(x, A.clone())[0].requires_grad
    assert not run(x.detach(), A.clone())[0].requires_grad
