"""Reads the records of traces and data sets. Each record carries its location for errors."""

import contextlib
import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TextIO

from tiffin.errors import InvalidArgument

_MAX_LINE_CHARACTERS = 64 << 20
_MAX_WHOLE_FILE_BYTES = 1 << 30


@dataclass(frozen=True)
class Record:
    location: str
    fields: Any

    def __post_init__(self) -> None:
        if not isinstance(self.fields, dict):
            self.reject("this is not a JSON object; give one for each record")

    def reject(self, problem: str) -> NoReturn:
        raise InvalidArgument(f"{self.location}: {problem}")

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def reject_field(self, name: str, expected: str) -> NoReturn:
        found = f"{self.fields[name]!r:.40}" if self.has(name) else "missing"
        self.reject(f"{name} is {found}; give {expected}")

    def text(self, name: str) -> str:
        value = self.fields.get(name)
        return value if isinstance(value, str) else self.reject_field(name, "text")

    def number(self, name: str, least: int, most: int) -> float:
        value = self.fields.get(name)
        if type(value) not in (int, float) or not least <= value <= most:
            self.reject_field(name, f"a number from {least} to {most}")
        return float(value)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        with path.open(encoding="utf-8", errors="replace") as file:
            lines = enumerate(_lines(path, file), 1)
            number = next((number for number, line in lines if "\ufffd" in line), 1)
        raise InvalidArgument(f"{path}, line {number}: this is not UTF-8; re-encode it") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == _MAX_LINE_CHARACTERS:
            raise InvalidArgument(f"{path}, line {number}: this is over 64 MiB; shorten it")
        yield line


def _parse(text: str, path: Path, line: int, remedy: str) -> Any:
    try:
        return json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        problem = getattr(error, "msg", "too deep or too long")
        raise InvalidArgument(f"{path}, line {line}: bad JSON ({problem}); {remedy}") from None


def read_text(path: Path) -> str:
    with _opened(path) as file:
        # Read in pieces, because `read` allocates the full requested size.
        pieces = []
        while piece := file.read(1 << 20):
            pieces.append(piece)
            if len(pieces) > _MAX_WHOLE_FILE_BYTES >> 20:
                raise InvalidArgument(f"{path} is over 1 GiB; give a part of it")
        return "".join(pieces)


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path, 1, "a file with a record on each line is named .jsonl")


def json_array(path: Path) -> Iterator[Record]:
    values = read_json(path)
    for number, value in enumerate(values if isinstance(values, list) else [values], 1):
        yield Record(f"{path}, record {number}", value)


def json_lines(path: Path) -> Iterator[Record]:
    with _opened(path) as file:
        for number, line in enumerate(_lines(path, file), 1):
            if line.strip():
                value = _parse(line, path, number, "give one whole record on each line")
                yield Record(f"{path}, line {number}", value)


def csv_rows(path: Path) -> Iterator[Record]:
    """Yield the rows, keyed by the lower-cased header. The header determines the delimiter."""
    csv.field_size_limit(_MAX_LINE_CHARACTERS)
    with _opened(path) as file:
        first = next(filter(str.strip, _lines(path, file)), "")
        file.seek(0)
        reader = csv.reader(_lines(path, file), delimiter=max(",;\t", key=first.count), strict=True)
        header: list[str] = []
        line = 1
        try:
            for row in reader:
                location, line = f"{path}, line {line}", reader.line_num + 1
                if not "".join(row).strip():
                    continue
                if not header:
                    header = [name.strip().lower() for name in row]
                elif len(row) == len(header):
                    yield Record(location, dict(zip(header, row, strict=True)))
                else:
                    raise InvalidArgument(
                        f"{location}: the header has {len(header)} fields and this row {len(row)}; "
                        "put the header first, and quote each text"
                    )
        except csv.Error as error:
            remedy = "close each quoted text, and double each quote inside it"
            raise InvalidArgument(f"{path}, line {line}: bad CSV ({error}); {remedy}") from None
