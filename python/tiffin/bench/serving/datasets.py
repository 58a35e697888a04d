"""Reads the LongBench and IMDB data sets in their published formats."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tiffin.bench.serving.records import Record, csv_rows, json_array, json_lines, read_text
from tiffin.errors import InvalidArgument

_READERS = {".jsonl": json_lines, ".json": json_array, ".csv": csv_rows}


class Sample(NamedTuple):
    context: str
    question: str


def longbench(path: Path) -> Iterator[Sample]:
    expected = "LongBench's .jsonl files, or the data.json of its second version"
    for record in _records(path, (".jsonl", ".json"), expected):
        if record.has("choice_A"):
            choices = [f"({letter}) {record.text(f'choice_{letter}')}" for letter in "ABCD"]
            question = "\n".join([record.text("question"), *choices])
        else:
            # LongBench's summary and code tasks have an empty input.
            question = record.text("input") or "Summarise this, or if it is code, continue it."
        yield Sample(record.text("context"), question)


def imdb(path: Path) -> Iterator[Sample]:
    files = sorted(file for file in path.rglob("[0-9]*.txt") if file.parent.name in ("pos", "neg"))
    expected = "the aclImdb folder, or .csv or .jsonl files with a field 'review' or 'text'"
    records = (
        (Record(str(file), {"text": read_text(file)}) for file in files)
        if files
        else _records(path, (".csv", ".jsonl"), expected)
    )
    for record in records:
        review = record.text("text" if record.has("text") else "review").strip()
        if not review:
            record.reject("the review is empty; remove it")
        yield Sample(review, "Is this review of a film positive or negative, and why?")


def _records(path: Path, suffixes: tuple[str, ...], expected: str) -> Iterator[Record]:
    if not path.exists():
        raise InvalidArgument(f"{path} does not exist; give {expected}")
    files = [
        file
        for file in (sorted(path.glob("[!.]*")) if path.is_dir() else [path])
        if file.suffix.lower() in suffixes
    ]
    if not files:
        raise InvalidArgument(f"{path} has nothing to read; give {expected}")
    for file in files:
        yield from _READERS[file.suffix.lower()](file)
