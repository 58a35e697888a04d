"""Measures the accuracy and the speed of the modes `fast` and `repair` against a full prefill."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import tiffin
from benchmarks.quality import questions
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.first_token import timed_generate
from tiffin.bench.node import running_node
from tiffin.hf._probe import cache_argument
from tiffin.hf._repair import DEFAULT_SHARE

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FULL = "full prefill"
_SLOT = "\0"


@dataclass(frozen=True)
class _QuestionSet:
    name: str
    templates: tuple[questions.Template, ...]
    seed: int
    shares: tuple[float, ...]
    subjects: int = 1


_SETS = (
    _QuestionSet("tuning", questions.TUNING, 1, (0.1, 0.2, DEFAULT_SHARE, 0.5)),
    _QuestionSet("held out", questions.HELD_OUT, 2, (0.2, DEFAULT_SHARE)),
    _QuestionSet("two subjects", questions.HELD_OUT, 3, (0.2, DEFAULT_SHARE), subjects=2),
)


@dataclass(frozen=True)
class _Answer:
    is_correct: bool
    log_probabilities: torch.Tensor  # At the position of the answer token.
    first_token_seconds: float


@dataclass(frozen=True)
class Outcome:
    """The result of answering one set of questions with one method."""

    questions: str
    method: str
    accuracy: float
    divergence: float
    time: Figure


class _Evaluator:
    def __init__(self, store: tiffin.Store) -> None:
        transformers.logging.disable_progress_bar()
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="auto")
        self._cached = tiffin.hf.CachedModel(self._model, store, frozen_weights=True)
        turns = [
            {"role": "system", "content": questions.SYSTEM_PROMPT},
            {"role": "user", "content": _SLOT},
        ]
        chat = self._tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True
        )
        self._preamble, self._tail = map(self._tokens, str(chat).split(_SLOT))

    def ask(self, question: questions.Question, share: float | None) -> _Answer:
        """Answer a question, with a full prefill if `share` is None.

        The first token is timed. The model is then given the start of the answer, and its next
        token is checked.
        """
        prompt = list(self._preamble)
        for document in map(self._tokens, question.documents):
            self._cached.add_document(document, self._preamble)
            prompt += document
        prompt += self._tokens(f"Question: {question.text}") + self._tail
        settings = {
            "input_ids": torch.tensor([prompt]),
            "attention_mask": torch.ones(1, len(prompt), dtype=torch.long),
            "max_new_tokens": 1,
            "do_sample": False,
            "return_dict_in_generate": True,
        }
        if share is None:
            timed = timed_generate(self._model, **settings)
        else:
            mode = "repair" if share else "fast"
            timed = timed_generate(self._cached, mode=mode, share=share, **settings)
            found = len(self._cached.last.documents)
            require(found == len(question.documents), "a document was not found")
        name = cache_argument(self._model)
        with torch.no_grad():
            start = torch.tensor([self._tokens(question.answer_start)])
            logits = self._model(start, logits_to_keep=1, **{name: timed.output[name]}).logits[0, 0]
        is_correct = int(logits.argmax()) == self._tokens(question.answer)[0]
        return _Answer(is_correct, logits.float().log_softmax(-1), timed.first_token_seconds)

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False).input_ids)


def _evaluate(evaluator: _Evaluator, question_set: _QuestionSet, count: int) -> list[Outcome]:
    methods = {
        FULL: None,
        "fast": 0.0,
        **{f"repair {share}": share for share in question_set.shares},
    }
    answers: dict[str, list[_Answer]] = defaultdict(list)
    for question in questions.questions(
        question_set.templates, count, question_set.seed, question_set.subjects
    ):
        for method, share in methods.items():
            answers[method].append(evaluator.ask(question, share))
    outcomes = []
    for method, method_answers in answers.items():
        divergences = [
            float(
                torch.nn.functional.kl_div(
                    ours.log_probabilities, full.log_probabilities, reduction="sum", log_target=True
                )
            )
            for ours, full in zip(method_answers, answers[FULL], strict=True)
        ]
        times, full_times = (
            [each.first_token_seconds * 1e3 for each in row]
            for row in (method_answers, answers[FULL])
        )
        time = summarise(f"{question_set.name}, {method}: first token", "ms", times, full_times)
        accuracy = statistics.fmean(answer.is_correct for answer in method_answers)
        outcomes.append(
            Outcome(question_set.name, method, accuracy, statistics.fmean(divergences), time)
        )
    return outcomes


def measure(program: str, count: int, plot: str | None) -> list[Figure]:
    if plot is not None:
        # Import now, so that a missing Matplotlib fails before the long run.
        from benchmarks.quality.plot import draw
    with running_node(program, 1 << 30) as node, tiffin.connect(node.address) as store:
        evaluator = _Evaluator(store)
        outcomes = [outcome for each in _SETS for outcome in _evaluate(evaluator, each, count)]
    if plot is not None:
        draw(outcomes, plot)
    figures = []
    for outcome in outcomes:
        name = f"{outcome.questions}, {outcome.method}"
        figures.append(summarise(f"{name}: accuracy", "", [outcome.accuracy]))
        figures += [summarise(f"{name}: KL", "nats", [outcome.divergence]), outcome.time]
    return figures
