"""Implements the command line of `tiffin bench serving`."""

import argparse
import contextlib
import json
import math
import os
import resource
import signal
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from tiffin.bench.serving import report, workloads
from tiffin.bench.serving.client import Engine
from tiffin.bench.serving.phases import PHASES, Drain, printable, run_phases
from tiffin.bench.serving.records import read_text
from tiffin.errors import Error, InvalidArgument


def _between(least: float, most: float) -> Callable[[str], float]:
    """Return a parser for a number in this range, with the type of `least`."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := type(least)(text)) <= most:
                return value
        kind = "a whole number" if isinstance(least, int) else "a number"
        raise argparse.ArgumentTypeError(f"give {kind} from {least} to {most}")

    return parse


def _phases(text: str) -> list[str]:
    names = set(text.split(","))
    if not names <= set(PHASES):
        raise argparse.ArgumentTypeError(f"give some of {','.join(PHASES)}")
    return [name for name in PHASES if name in names]


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError('give a JSON object, such as {"ignore_eos": true}')


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tiffin bench serving",
        description="Measures an OpenAI-compatible engine with a cold store and with a warm one. "
        "It empties the engine's own prefix cache, so give it an engine that serves nobody else.",
        allow_abbrev=False,
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--url", help="the engine, such as http://127.0.0.1:8000")
    source.add_argument(
        "--compare", nargs="+", type=Path, metavar="FILE", help="show saved runs side by side"
    )

    def add(flag: str, kind: Any, default: object, description: str, **options: Any) -> None:
        shown = description if default is None else f"{description} ({default})"
        options.setdefault(
            "metavar", None if "choices" in options else flag.rpartition("-")[2].upper()
        )
        group.add_argument(flag, type=kind, default=default, help=shown, **options)

    tokens = _between(1, workloads.MAX_TOKENS)
    group = parser.add_argument_group("the engine")
    add("--model", str, None, "the model (the first that the engine lists)")
    add("--api", str, "completions", "the route", choices=("completions", "chat"))
    add("--key-file", Path, None, "the file that contains the API key")
    add("--key-variable", str, None, "the environment variable that has the API key")
    add("--extra", _json_object, None, "more fields for every request", metavar="JSON")
    group = parser.add_argument_group("the workload")
    add("--workload", str, "chat", "the kind of prompts to send", choices=workloads.WORKLOADS)
    add("--data", Path, None, "the trace, or the data set's folder or file", metavar="PATH")
    add("--requests", _between(1, 100_000), 200, "at most this many in a phase")
    add("--seed", _between(0, 2**63), 0, "fixes the prompts and their times")
    add("--output-tokens", tokens, None, "the token limit of an answer (32, or a trace's own)")
    add("--passage-tokens", _between(1, 1 << 20), 1024, "chat, rag: a turn's or document's length")
    add("--turns", _between(1, 1000), 4, "chat: turns in a conversation")
    add("--documents", _between(1, 10_000), 100, "rag: documents in the corpus")
    add("--retrieved", _between(1, 100), 3, "rag: documents in a prompt")
    add("--block-tokens", tokens, None, "trace: what a hash id stands for (512, given lengths)")
    add("--max-input-tokens", tokens, workloads.MAX_TOKENS, "files: truncate longer texts")
    group = parser.add_argument_group("the load")
    add("--rate", _between(0.001, math.inf), None, "requests a second (1, or a trace's own times)")
    add("--speed", _between(0.001, 1e6), None, "trace: how many times faster it is played (1)")
    add("--concurrency", _between(1, 4096), 256, "the most requests in flight")
    add("--timeout", _between(0.01, 86400), 600.0, "seconds for a request, or a drain's step")
    group = parser.add_argument_group("the phases")
    add("--phases", _phases, ",".join(PHASES), "the phases to run")
    add("--settle", _between(0.0, 86400), 5.0, "seconds to let saves finish before a drain")
    add("--drain-command", str, None, "a shell command that empties the engine's own cache")
    group.add_argument("--no-reset", action="store_true", help="leave the engine's cache as it is")
    group = parser.add_argument_group("the report")
    add("--name", str, None, "what the table calls this engine (its URL)")
    add("--save", Path, None, "write the JSON here too", metavar="FILE")
    group.add_argument("--json", action="store_true", help="print JSON")
    return parser.parse_args(argv)


def _key(arguments: argparse.Namespace) -> str | None:
    if arguments.key_file:
        return read_text(arguments.key_file).strip()
    if not arguments.key_variable:
        return None
    if arguments.key_variable not in os.environ:
        raise InvalidArgument("the variable that --key-variable names is not set; export it")
    return os.environ[arguments.key_variable].strip()


def _is_writable(file: Path) -> bool:
    if file.exists():
        return not file.is_dir() and os.access(file, os.W_OK)
    return file.parent.is_dir() and os.access(file.parent, os.W_OK)


def _measure(arguments: argparse.Namespace) -> report.Run:
    use_chat_api, extra = arguments.api == "chat", arguments.extra or {}
    engine = Engine(arguments.url, _key(arguments), arguments.timeout, use_chat_api, extra)
    chosen = {field.name: getattr(arguments, field.name) for field in fields(workloads.Settings)}
    requests = workloads.plan(workloads.Settings(**chosen))
    engine.model = arguments.model or engine.first_model()
    drain = Drain(arguments.settle, not arguments.no_reset, arguments.drain_command)
    phases = run_phases(engine, requests, arguments.phases, drain, arguments.concurrency)
    shown = [*chosen, "url", "api", "concurrency", "timeout", "settle", "no_reset"]
    return report.Run(
        arguments.name or arguments.url,
        engine.model,
        f"{arguments.workload}, {len(requests)} requests over {requests[-1].due:.1f} s",
        workloads.digest(requests, arguments.api),
        {name: str(value) for name in shown if (value := getattr(arguments, name)) is not None},
        phases,
    )


def main(argv: list[str] | None = None) -> int:
    """Return 1 if a request or a phase failed, 2 for bad input, and otherwise 0."""
    arguments = _parse_arguments(argv)
    try:
        if arguments.save and not _is_writable(arguments.save):
            raise InvalidArgument(f"cannot write {arguments.save}; give another --save")
        runs = report.read_runs(arguments.compare) if arguments.compare else [_measure(arguments)]
        print(report.as_json(runs) if arguments.json else report.as_table(runs), flush=True)
        if arguments.save:
            arguments.save.write_text(report.as_json(runs) + "\n")
    except (Error, OSError) as error:
        print(f"tiffin: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InvalidArgument | OSError) else 1
    phases = [phase for run in runs for phase in run.phases]
    is_complete = arguments.compare or len(phases) == len(arguments.phases)
    return int(not is_complete or any(one.error for phase in phases for one in phase.outcomes))


if __name__ == "__main__":
    # Ctrl-C must not wait for the requests in flight, each of which holds a descriptor.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.exit(main())
