"""Asks a real model about one long text, with and without Tiffin."""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import tiffin
from tiffin.bench.first_token import MODEL, Timed, timed_generate
from tiffin.bench.node import running_node

HANDBOOK = Path(__file__).with_name("handbook.txt")
QUESTIONS = [
    "In which year was the Lunch Line founded?",
    "What does the bottom bowl of a tiffin hold?",
    "What does a white ring around the mark mean?",
    "What do three short blasts of the whistle mean?",
]


class Demo:
    def __init__(self) -> None:
        transformers.logging.disable_progress_bar()
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.float32
        )
        self.speedups: list[float] = []
        self.all_agree = True

    def ask(self, cached: tiffin.hf.CachedModel, question: str) -> None:
        messages = [{"role": "user", "content": f"{HANDBOOK.read_text()}\nQuestion: {question}"}]
        prompt = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        settings = {**prompt, "max_new_tokens": 24, "do_sample": False}
        plain = timed_generate(self.model, **settings)
        ours = timed_generate(cached, **settings)
        self._report(question, plain, ours, cached.last)

    def _report(self, question: str, plain: Timed, ours: Timed, reuse: tiffin.hf.Reuse) -> None:
        agree = torch.equal(plain.output, ours.output)
        self.all_agree &= agree
        if reuse.reused_tokens > 0:
            self.speedups.append(plain.first_token_seconds / ours.first_token_seconds)
        answer = self.tokenizer.decode(
            ours.output[0, reuse.prompt_tokens :], skip_special_tokens=True
        )
        print(f"\nQ: {question}\nA: {' '.join(answer.split())}")
        print(
            f"   first token: {plain.first_token_seconds:.2f} s without Tiffin, "
            f"{ours.first_token_seconds:.2f} s with; "
            f"reused {reuse.reused_tokens} of {reuse.prompt_tokens} tokens; "
            f"answers {'agree' if agree else 'DIFFER'}",
            flush=True,
        )


def main() -> int:
    print(f"Loading {MODEL}", flush=True)
    demo = Demo()
    program = str(Path(sys.executable).with_name("tiffin"))
    with (
        tempfile.TemporaryDirectory(prefix="tiffin-demo-") as disk,
        running_node(program, 256 << 20, "--disk", disk, "--disk-size", "512MiB") as node,
        tiffin.connect(node.address) as store,
    ):
        print(f"A node runs in another process. Copies use {tiffin.instruction_set()}.")
        print("The first question fills the cache; the others load the text's KV from it.")
        cached = tiffin.hf.CachedModel(demo.model, store)
        for question in QUESTIONS[:-1]:
            demo.ask(cached, question)

        store.flush()
        node.kill()
        node.start()
        stats = store.stats()
        print(
            f"\nThe node was killed with SIGKILL. A new one found {stats['objects']} blocks on disk"
        )
        print(f"({stats['disk_io']}), and has none in memory yet.")
        demo.ask(cached, QUESTIONS[-1])
    if not demo.all_agree or len(demo.speedups) != len(QUESTIONS) - 1:
        print("\nFailed: an answer differed, or a prefix was not reused.")
        return 1
    print(f"\nAll answers agree. First tokens came {statistics.median(demo.speedups):.0f}x sooner.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
