"""Streams a real model's hidden states to a trainer process, which trains a draft head on them.

As in EAGLE-3, the head sees three of the model's layers at one token and the embedding of the next,
and learns to predict the model's next output. Nothing is written to disk: when the store is full of
unread samples, the inference process waits for the trainer.
"""

import argparse
import multiprocessing
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

import tiffin
from tiffin import samples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HANDBOOK = Path(__file__).with_name("handbook.txt")
TOKENS = 48  # The length of one sample.
DRAFT_VOCABULARY = 8192  # The head predicts only the lowest ids, which are the common tokens.
REPORTS = 5
TIMEOUT_SECONDS = 300  # Long, because each process must import torch before it responds.


def infer(store: tiffin.Store, steps: int) -> None:
    import transformers  # Slow to import, and the trainer's process does not need it.

    transformers.logging.disable_progress_bar()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = tokenizer(HANDBOOK.read_text(), return_tensors="pt").input_ids[0]
    layers = model.config.num_hidden_layers
    starts = torch.randint(len(text) - TOKENS, (steps,), generator=torch.Generator().manual_seed(0))

    with samples.Writer(store, timeout=TIMEOUT_SECONDS) as writer, torch.inference_mode():
        # The model ties its output layer to its embeddings, so this one matrix is both.
        writer.put("embeddings", {"weight": model.get_input_embeddings().weight.bfloat16()})
        for step, start in enumerate(starts):
            ids = text[start : start + TOKENS]
            states = model.model(ids[None], output_hidden_states=True, use_cache=False)
            auxiliary = [states.hidden_states[layer][0] for layer in (2, layers // 2, layers - 3)]
            sample = {
                "input_ids": ids,
                "hidden_states": torch.cat(auxiliary, dim=-1).bfloat16(),
                "last_hidden_state": states.last_hidden_state[0].bfloat16(),
            }
            writer.put(f"step-{step}", sample)


class DraftHead(nn.Module):
    """Fuses the features, and runs one causal Transformer layer over them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.fuse = nn.Linear(4 * width, width)
        self.layer = nn.TransformerEncoderLayer(
            width, nhead=1, dim_feedforward=width, dropout=0.0, norm_first=True
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        # The layers' scales differ by orders of magnitude.
        parts = nn.functional.rms_norm(features.unflatten(-1, (4, self.width)), [self.width])
        mask = nn.Transformer.generate_square_subsequent_mask(len(features))
        drafted: torch.Tensor = self.layer(self.fuse(parts.flatten(-2)), mask, is_causal=True)
        return drafted


def train(address: str, steps: int) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    with (
        tiffin.connect(address) as store,
        samples.Reader(store, timeout=TIMEOUT_SECONDS) as reader,
    ):
        embeddings = reader.take("embeddings")["weight"].float()
        output_layer = embeddings[:DRAFT_VOCABULARY].T
        head = DraftHead(embeddings.shape[1])
        optimizer = torch.optim.AdamW(head.parameters(), lr=1e-3)
        losses = []
        for step in range(steps):
            sample = reader.take(f"step-{step}")
            next_embeddings = embeddings[sample["input_ids"][1:]]
            drafted = head(
                torch.cat([sample["hidden_states"][:-1].float(), next_embeddings], dim=-1)
            )
            target = (sample["last_hidden_state"][1:].float() @ output_layer).softmax(dim=-1)
            loss = nn.functional.cross_entropy(drafted @ output_layer, target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if len(losses) == steps // REPORTS or step == steps - 1:
                print(f"step {step + 1:4}: loss {statistics.mean(losses):.3f}", flush=True)
                losses.clear()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="one sample each (100)")
    steps = parser.parse_args().steps
    if not REPORTS <= steps <= 1_000_000:
        parser.error(f"give --steps from {REPORTS} to 1000000")

    print(f"Streaming the hidden states of {MODEL} to a trainer process", flush=True)
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    with tiffin.open(memory="64MiB") as store:
        context = multiprocessing.get_context("spawn")
        trainer = context.Process(target=train, args=(store.address, steps), daemon=True)
        trainer.start()
        infer(store, steps)
        trainer.join()
        left = store.stats()["objects"]
    if trainer.exitcode != 0 or left != 0:
        print(f"Failed: the trainer exited with {trainer.exitcode}, and left {left} samples.")
        return 1
    print(f"The trainer took all {steps} samples, and the store is empty.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
