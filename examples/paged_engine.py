"""A small serving engine: a real model, with its KV in the pages of Tiffin's block manager.

Several requests run at once in a pool that cannot hold them all, so blocks are evicted to a store
and loaded again. The answers are checked against those of Transformers alone.
"""

import sys
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

import tiffin
from tiffin import kv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS = 16
NEW_TOKENS = 12
STEP_TOKENS = 64  # Chunked prefill: long prompts are interleaved with requests that are decoding.


@dataclass
class Request:
    tokens: list[int]  # The prompt, and then the answer.
    length: int  # The total length at which generation stops.
    sequence: kv.Sequence | None = None
    pending_tokens: list[int] = field(default_factory=list)  # Sampled, but not yet in the sequence.
    reused: int = 0
    loaded: int = 0


@dataclass
class Step:
    """One request's part of a forward pass."""

    positions: range
    page_table: torch.Tensor


def paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *_unused: Any,
    kv_pages: torch.Tensor,
    steps: list[Step],
    scaling: float,
    **_others: Any,
) -> tuple[torch.Tensor, None]:
    """Compute attention for the concatenated tokens of several requests, with KV in the pages."""
    pages = kv_pages[module.layer_idx]  # [page, key or value, head, token, width]
    sizes = [len(step.positions) for step in steps]
    queries = query[0].split(sizes, dim=1)
    new_kv = torch.cat([key, value]).permute(2, 0, 1, 3).split(sizes)
    outputs = []
    for step, step_query, step_kv in zip(steps, queries, new_kv, strict=True):
        seen = torch.arange(step.positions.stop)
        new = seen[step.positions.start :]
        pages[step.page_table[new // BLOCK_TOKENS], :, :, new % BLOCK_TOKENS] = step_kv
        past = pages[step.page_table[seen // BLOCK_TOKENS], :, :, seen % BLOCK_TOKENS]
        keys, values = past.permute(1, 2, 0, 3)
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                step_query, keys, values, seen <= new[:, None], scale=scaling, enable_gqa=True
            )
        )
    return torch.cat(outputs, dim=1).transpose(0, 1)[None], None


class Engine:
    def __init__(self, model: Any, store: tiffin.Store, memory: str) -> None:
        groups = kv.model_groups(model.config, block_tokens=BLOCK_TOKENS, dtype=model.dtype)
        layout = kv.Layout(MODEL, groups)
        pools = kv.Pools(layout, memory)
        self.pages = torch.empty(len(groups[0].layers), *pools.tensor_shape(0), dtype=model.dtype)
        self.manager = kv.BlockManager(pools, kv.Pages(layout, [list(self.pages)]), store)
        self.model = model
        self.peak_batch_size = 0

    def run(self, requests: list[Request]) -> None:
        waiting = deque(requests)
        running: list[Request] = []
        while waiting or running:
            while waiting and self._admit(waiting[0]):
                running.append(waiting.popleft())
            batch = []
            for request in list(running):
                sequence = request.sequence
                assert sequence is not None
                if sequence.loading and len(running) > 1:
                    continue
                if sequence.grow(request.pending_tokens, max_step_tokens=STEP_TOKENS):
                    batch.append((request, sequence))
                else:  # Preempt the request. Its blocks stay reusable for its next admission.
                    sequence.free()
                    running.remove(request)
                    waiting.appendleft(request)
                request.pending_tokens = []
            if batch:
                self._forward(batch)
            for request, sequence in batch:
                if len(request.tokens) == request.length:
                    request.reused, request.loaded = sequence.reused_tokens, sequence.loaded_tokens
                    sequence.free()
                    running.remove(request)

    def _admit(self, request: Request) -> bool:
        request.sequence = self.manager.add(request.tokens, request.length - len(request.tokens))
        return request.sequence is not None

    @torch.no_grad()
    def _forward(self, batch: list[tuple[Request, kv.Sequence]]) -> None:
        steps = [Step(sequence.step, torch.tensor(sequence.page_table())) for _, sequence in batch]
        tokens = [request.tokens[at] for request, sequence in batch for at in sequence.step]
        logits = self.model(
            input_ids=torch.tensor([tokens]),
            position_ids=torch.tensor([[at for step in steps for at in step.positions]]),
            logits_to_keep=torch.tensor([len(step.positions) for step in steps]).cumsum(0) - 1,
            use_cache=False,
            kv_pages=self.pages,
            steps=steps,
        ).logits[0]
        for (request, sequence), step, scores in zip(batch, steps, logits, strict=True):
            sequence.advance()
            if step.positions.stop == len(request.tokens):
                request.pending_tokens = [int(scores.argmax())]
                request.tokens += request.pending_tokens
        self.peak_batch_size = max(self.peak_batch_size, len(batch))


def main() -> int:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    handbook = (Path(__file__).parent / "handbook.txt").read_text()
    passages = [handbook[start : start + 500] for start in range(0, 2500, 500)]
    prompts = [
        tokenizer.encode(passage + ending)
        for ending in ("\n\nIn short:", "\n\nThe main rule here is")
        for passage in passages
    ]
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    expected = [model.generate(torch.tensor([prompt]), **greedy)[0].tolist() for prompt in prompts]

    transformers.AttentionInterface.register("tiffin_pages", paged_attention)
    model.set_attn_implementation("tiffin_pages")
    requests = [Request(list(prompt), len(prompt) + NEW_TOKENS) for prompt in prompts]
    with tiffin.open(memory="256MiB") as store:
        engine = Engine(model, store, memory="20MiB")
        engine.run(requests)
        stats = engine.manager.stats()

    for request in requests:
        answer = tokenizer.decode(request.tokens[-NEW_TOKENS:])
        print(f"{request.reused:4} tokens reused, {request.loaded:4} through the store: {answer!r}")
    same = [request.tokens for request in requests] == expected
    print(f"{engine.manager.pools[0].pages} pages, up to {engine.peak_batch_size} requests at once")
    print(f"{stats.evicted_blocks} blocks evicted, {stats.offloaded_blocks} offloaded")
    print(f"{stats.loaded_tokens} tokens reloaded")
    print("The answers equal those of Transformers alone." if same else "The answers differ!")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
