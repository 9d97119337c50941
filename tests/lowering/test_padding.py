"""Only the tokens that a result depends on are computed, and attention skips the keys that its mask hides."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchkiln
from tests.support import assert_matches_eager
from torchkiln import aot

AUTO = torch.export.Dim.AUTO
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def skips_padding(run):
    return any(kernel.kind == "list of tokens" for kernel in run.artifact.metadata.kernels["main"])


def masks(batch, length):
    """Padding on the right, on the left and in holes, a sequence that is all padding, and none at all."""
    right = torch.arange(length) < torch.linspace(1, length, batch)[:, None]
    holes = torch.rand(batch, length) < 0.5
    holes[-1] = False
    return [each.long() for each in (right, right.flip(1), holes, torch.ones_like(right))]


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv, self.out, self.norm = attend, nn.Linear(128, 384), nn.Linear(128, 128), nn.LayerNorm(128)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        return self.norm(x + F.gelu(self.out(self.attend(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2))))


class Encoder(nn.Module):
    def __init__(self, attend, end):
        super().__init__()
        self.layers, self.end = nn.ModuleList(Layer(attend) for _ in range(2)), end

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, mask)
        return self.end(x, mask)


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask.bool())


def written_out(q, k, v, mask):
    return (q @ k.mT / 6).masked_fill(mask == 0, -1e9).softmax(-1) @ v


def additive(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, (1.0 - mask) * torch.finfo().min)


def mildly(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, (1.0 - mask) * -2)


def mean(x, mask):
    weights = mask[..., None].expand_as(x).float()
    return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


ENDS = {
    "mean": mean,
    "max": lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e4).amax(1),
    "first and last": lambda x, mask: x[:, 0] + x[:, -1],
    "last real": lambda x, mask: x[torch.arange(x.shape[0]), mask.sum(1) - 1],
    "masked tokens": lambda x, mask: x * mask[..., None],
    "weights of padding": lambda x, mask: (x * (1 - mask[..., None])).sum(1),
}


@pytest.mark.parametrize(
    "attend, end, batch",
    [
        (fused, "mean", 4),
        (written_out, "max", 4),
        (additive, "first and last", 4),
        (fused, "last real", 4),
        (mildly, "masked tokens", 4),
        (additive, "weights of padding", 4),
        (fused, "mean", 1),
    ],
)
def test_padding_is_skipped(attend, end, batch):
    calls = [(torch.randn(batch, 200 // batch + 3, 128), mask) for mask in masks(batch, 200 // batch + 3)]
    run = assert_matches_eager(Encoder(attend, ENDS[end]).eval(), *calls[0], more_args=calls[1:], atol=1e-4, rtol=1e-4)
    assert skips_padding(run)


def test_every_token_is_computed_where_a_result_depends_on_the_padding():
    calls = [(torch.randn(4, 50, 128), mask) for mask in masks(4, 50)]
    model = Encoder(fused, lambda x, mask: (x.mean(1), mean(x, mask))).eval()
    assert_matches_eager(model, *calls[0], more_args=calls[1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", pytest.param("llama", marks=pytest.mark.long), "gpt2"])
def test_classifiers_of_any_batch_and_length(family):
    config = transformers.AutoConfig.for_model(family, vocab_size=50, pad_token_id=0, use_cache=False, **SIZES)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()

    def classify(mask, ids):
        return model(input_ids=ids * mask, attention_mask=mask).logits

    calls = [(mask, torch.randint(1, 50, mask.shape)) for shape in ((4, 50), (1, 7), (3, 33)) for mask in masks(*shape)]
    shapes = ({0: AUTO, 1: AUTO},) * 2
    assert skips_padding(
        assert_matches_eager(classify, *calls[0], more_args=calls[1:], dynamic_shapes=shapes, atol=1e-5, rtol=1e-4)
    )


def test_hidden_blocks_of_keys_are_skipped_unless_they_hold_a_nan():
    def sliding(q, k, v, mask):
        places = torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(
            q, k, v, ((places - places[:, None]).abs() < 40) & mask[:, None, None].bool()
        )

    q, k, v = torch.randn(3, 2, 2, 300, 16)
    spoiled = v.clone()
    spoiled[0, 1, -1, 2] = math.nan
    calls = [(q, k, v, mask) for mask in masks(2, 300)] + [(q, k, spoiled, masks(2, 300)[0])]
    run = assert_matches_eager(sliding, *calls[0], more_args=calls[1:])
    assert "visible keys" in [kernel.kind for kernel in run.artifact.metadata.kernels["main"]]


def test_masks_that_follow_a_rule_are_not_stored():
    def attend(q, k, v, documents):
        places = torch.arange(q.shape[2])
        gap = places[:, None] - places
        shows = (gap >= 0) & (gap < 150) & (documents[:, None] == documents)
        return (q @ k.mT / 4 + torch.where(shows, 0.0, -1e9)).softmax(-1) @ v

    q, k, v = torch.randn(3, 1, 2, 410, 16)
    calls = [(q, k, v, each) for each in (torch.arange(410) // 170, torch.randint(3, (410,)), torch.zeros(410).long())]
    run = assert_matches_eager(attend, *calls[0], more_args=calls[1:])
    assert {"mask", "transpose"}.isdisjoint(kernel.kind for kernel in run.artifact.metadata.kernels["main"])


class Trained(nn.Module):
    def __init__(self, attend, end):
        super().__init__()
        self.embed, self.encoder, self.head = nn.Embedding(50, 128), Encoder(attend, end), nn.Linear(128, 3)

    def forward(self, ids, mask):
        return self.head(self.encoder(self.embed(ids), mask)).square().mean()


def step_skips_padding(model, calls, **options):
    """Holds every gradient against eager's."""
    parameters = dict(model.named_parameters())
    optimizer = torch.optim.SGD(parameters.values())
    exported = aot.export_training(model, kwargs=calls[0], optimizer=optimizer, evaluate=False, **options)
    run = torchkiln.load(exported.compile())
    for call in calls:
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernel's gradient is wrong where all keys are far below.
            loss = model(**call)
        loss = getattr(loss, "loss", loss)
        expected = dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values()))))
        torch.testing.assert_close(tuple(run.gradients(**call)), (loss.detach(), expected), atol=2e-5, rtol=1e-3)
    kernels = run.artifact.metadata.kernels["gradients"]
    return any(kernel.kind == "list of tokens" for kernel in kernels)


@pytest.mark.parametrize(
    "attend, end, shape",
    [
        (fused, "mean", (3, 70)),
        (written_out, "last real", (4, 40)),
        pytest.param(additive, "first and last", (1, 128), marks=pytest.mark.long),
        pytest.param(fused, "weights of padding", (4, 40), marks=pytest.mark.long),
    ],
)
def test_a_training_step_skips_padding(attend, end, shape):
    calls = [{"ids": torch.randint(50, shape), "mask": mask} for mask in masks(*shape)]
    assert step_skips_padding(Trained(attend, ENDS[end]), calls)


@pytest.mark.long
def test_a_step_whose_loss_reads_the_padding_computes_it():
    calls = [{"ids": torch.randint(50, (3, 70)), "mask": mask} for mask in masks(3, 70)]
    step_skips_padding(Trained(fused, lambda x, mask: x.mean(1)), calls)


def labelled(mask, task):
    ids = torch.randint(1, 50, mask.shape) * mask
    labels = torch.randint(2, mask.shape[:1]) if task == "SequenceClassification" else ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize(
    "family, task, attention",
    [
        ("llama", "CausalLM", "sdpa"),
        pytest.param("bert", "SequenceClassification", "eager", marks=pytest.mark.long),
        pytest.param("bert", "MaskedLM", "sdpa", marks=pytest.mark.long),
        pytest.param("gpt2", "SequenceClassification", "sdpa", marks=pytest.mark.long),
        pytest.param("t5", "Seq2SeqLM", "eager", marks=pytest.mark.long),
    ],
)
@pytest.mark.filterwarnings("ignore:the export holds only")
def test_steps_of_transformers_at_any_batch_and_length(family, task, attention):
    settings = {"vocab_size": 2100, "pad_token_id": 0, "use_cache": False, "decoder_start_token_id": 0, **SIZES}
    if family == "t5":  # Rounding can move an input of ReLU across zero, where its gradient jumps, in eager too.
        settings |= {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 2, "d_ff": 256}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, attn_implementation=attention).eval()
    calls = [labelled(mask, task) for shape in ((4, 70), (2, 9)) for mask in masks(*shape)]
    shapes = {name: dict.fromkeys(range(each.dim()), AUTO) for name, each in calls[0].items()}
    assert step_skips_padding(model, calls, dynamic_shapes=shapes)


def test_dropout_draws_the_same_numbers_with_and_without_the_padding():
    def dropping(q, k, v, mask):
        return F.dropout(F.scaled_dot_product_attention(q, k, v, mask.bool(), dropout_p=0.2), 0.3)

    model, call = Trained(dropping, mean), (torch.randint(50, (4, 40)), masks(4, 40)[0])
    exported = aot.export_training(model, *call, optimizer=torch.optim.SGD(model.parameters()), evaluate=False)
    skipping, whole = (torchkiln.load(exported.compile(tuned=tuned)) for tuned in (True, False))
    skipping.manual_seed(1)
    whole.manual_seed(1)
    assert "list of tokens" in [kernel.kind for kernel in skipping.artifact.metadata.kernels["gradients"]]
    torch.testing.assert_close(skipping.gradients(*call), whole.gradients(*call), atol=2e-5, rtol=1e-3)
