"""Updates the table between two markers of a Markdown file, and the plot next to that file."""

import importlib
from pathlib import Path

import tiffin
from tiffin.bench.compare import table

BEGIN, END = "<!-- `make bench` writes from here -->", "<!-- to here -->"


class Page:
    """A Markdown page. The constructor validates it, so that a bad page fails before the run."""

    def __init__(self, path: Path, setting: str, order: list[str], keep_rows: bool) -> None:
        self._path, self._setting, self._order, self._keep_rows = path, setting, order, keep_rows
        self._draw = importlib.import_module("tiffin.bench.compare.plot").draw
        self._read()

    def update(self, lines: list[list[str]]) -> None:
        before, kept, after = self._read()
        by_work = {line[0]: line for line in kept + lines}
        lines = [by_work[work] for work in self._order if work in by_work]
        plot = self._path.with_suffix(".svg")
        picture = f"![The table's speeds as bars]({plot.name})"
        parts = [BEGIN, self._setting, table.markdown(lines), picture, END]
        replace_file(self._path, before + "\n\n".join(parts) + after)
        self._draw(lines, plot)

    def _read(self) -> tuple[str, list[list[str]], str]:
        before, _, rest = self._path.read_text("utf-8", "surrogateescape").partition(BEGIN)
        inside, found, after = rest.partition(END)
        if not found:
            raise tiffin.InvalidArgument(
                f"{self._path} has no markers for the table; add the lines {BEGIN} and {END}"
            )
        kept = table.from_markdown(inside) if self._keep_rows else []
        if kept and self._setting not in inside:
            raise tiffin.InvalidArgument(
                f"the other rows of {self._path} are from another machine or setting than "
                f'"{self._setting}"; run all rows, or leave out --page'
            )
        return before, kept, after


def replace_file(path: Path, text: str) -> None:
    """Replace the file atomically, so that it is never left half written."""
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text, "utf-8", "surrogateescape")
    draft.replace(path.resolve())
