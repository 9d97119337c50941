"""Fine-tunes a pretrained language model with LoRA to write dates in the ISO form, and saves an adapter for peft."""

from __future__ import annotations

import argparse
import datetime
import random
import statistics
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchkiln
from torchkiln import aot

BATCH, LENGTH = 4, 32
BATCHES_PER_UPDATE, UPDATES_PER_EPOCH = 2, 8
UNSCORED = -100


def batch_of_dates(tokenizer, pick: random.Random) -> dict[str, torch.Tensor]:
    """Only the answers count toward the loss."""
    tokens, labels = torch.full((BATCH, LENGTH), tokenizer.eos_token_id), torch.full((BATCH, LENGTH), UNSCORED)
    for row in range(BATCH):
        date = datetime.date(1900, 1, 1) + datetime.timedelta(pick.randrange(50_000))
        question, answer = tokenizer([f"{date:%B} {date.day}, {date.year} is", f" {date}."]).input_ids
        tokens[row, : len(question) + len(answer)] = torch.tensor(question + answer)
        labels[row, len(question) : len(question) + len(answer)] = torch.tensor(answer)
    return {"input_ids": tokens, "labels": labels}


def pretrained(name: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)


def main(name: str, folder: Path, epochs: int) -> list[float]:
    torch.manual_seed(0)
    tokenizer, pick = AutoTokenizer.from_pretrained(name), random.Random(0)
    held_out = [batch_of_dates(tokenizer, pick) for _ in range(4)]
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16, lora_dropout=0.05)
    model = peft.get_peft_model(pretrained(name), adapters).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=epochs * UPDATES_PER_EPOCH)

    exported = aot.export_training(model, kwargs=held_out[0], optimizer=optimizer, max_grad_norm=1.0)
    trainer = torchkiln.load(exported.compile())
    trainer.follow(scheduler)

    folder.mkdir(parents=True, exist_ok=True)
    losses = []
    for epoch in range(epochs + 1):
        for _ in range(UPDATES_PER_EPOCH if epoch else 0):
            for _ in range(BATCHES_PER_UPDATE):
                trainer.accumulate(**batch_of_dates(tokenizer, pick))
            trainer.update()
        losses.append(statistics.mean(float(trainer.evaluate(**batch).loss) for batch in held_out))
        print(f"after {epoch} epochs: held-out loss {losses[-1]:.4f}")
        trainer.save_checkpoint(folder / "checkpoint.safetensors", frozen=False)

    model.load_state_dict(trainer.state_dict())
    model.save_pretrained(folder)
    loaded = peft.PeftModel.from_pretrained(pretrained(name), folder)
    with torch.no_grad():
        loss = statistics.mean(float(loaded(**batch).loss) for batch in held_out)
    print(f"with the adapter that peft loads from {folder}: {loss:.4f}")
    return [*losses, loss]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", dest="name", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--folder", type=Path, default="build/dates-adapter")
    parser.add_argument("--epochs", type=int, default=3)
    main(**vars(parser.parse_args()))
