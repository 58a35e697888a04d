"""Finds the code that a model runs and that is not vLLM's: hooks, patches and plug-ins' classes.

A hook or a patch can read any state, so nothing that could be hashed says what it computes.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as torch_modules

from tiffin.errors import InvalidArgument
from tiffin.vllm._files import hash_file

# What their code computes follows from their versions and the engine's settings.
_STANDARD = {
    *("vllm", "torch", "transformers", "typing_extensions", *sys.stdlib_module_names),
    *("huggingface_hub", "kernels"),  # Transformers decorates its layers with these.
}
_MAX_WRAPPERS = 16


class _Use(NamedTuple):
    """A function, or another callable, in one place of a model."""

    place: str
    code: Any
    is_method: bool  # Or a hook. Otherwise it is an attribute's value, such as a kernel.

    @property
    def scope(self) -> Mapping[str, Any]:
        """The globals of its module. Unlike `__module__`, `functools.wraps` does not copy them."""
        if inspect.isfunction(self.code):
            return self.code.__globals__
        module = type(self.code).__module__
        return getattr(sys.modules.get(module), "__dict__", {"__name__": module})

    @property
    def package(self) -> str:
        return str(self.scope.get("__name__", "")).partition(".")[0]

    @property
    def is_installed(self) -> bool:
        file = self.scope.get("__file__")
        if file is None:
            return self.package != "__main__"
        return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)

    def __str__(self) -> str:
        is_named = inspect.isfunction(self.code) or inspect.isbuiltin(self.code)
        named = self.code if is_named else type(self.code)
        return f"{self.place} is {self.scope.get('__name__')}.{named.__qualname__}"


class CodeWatch:
    """`parts` are a model's layers and their helpers, by name, as they are at the start.

    With `is_named`, the user has given the model a revision, which covers its patches of now.
    """

    def __init__(self, parts: Mapping[str, Any], is_named: bool) -> None:
        classes = _classes(parts)
        self._sources = {own: _source(own) for own in classes if _package(own) not in _STANDARD}
        # Code with no package is what vLLM generates from a model's own.
        packages = {"", *map(_package, self._sources)}
        uses = list(_uses(parts))
        self._standard = {str(use) for use in uses if use.is_method and use.package in _STANDARD}
        self._accepted = {
            (use.place, id(use.code)): use.code  # Holding it keeps its id from being reused.
            for use in uses
            if is_named or use.package in packages
        }
        self._is_named = is_named

    def describe(self, parts: Mapping[str, Any]) -> list[object]:
        """Raises `InvalidArgument` if they run code that cannot be identified."""
        facts: list[object] = []
        for own in _classes(parts):
            if _package(own) in _STANDARD:
                continue
            if own not in self._sources or not (self._sources[own] or self._is_named):
                raise InvalidArgument(f"the model has a layer of the class {own.__qualname__}")
            facts.append(self._sources[own])
        standard = set()
        for use in _uses(parts):
            if use.package in _STANDARD:
                standard.update([str(use)] if use.is_method else [])
            elif (use.place, id(use.code)) in self._accepted:
                facts.append(str(use))
            elif use.is_method or not use.is_installed:
                raise InvalidArgument(f"the model is hooked or patched: {use}")
        return [*facts, sorted(standard ^ self._standard)]


def _package(own: type) -> str:
    return own.__module__.partition(".")[0]


def _classes(parts: Mapping[str, Any]) -> list[type]:
    return list(dict.fromkeys(own for part in parts.values() for own in type(part).__mro__))


def _source(own: type) -> str:
    """Empty if it has no file."""
    try:
        return hash_file(Path(inspect.getfile(own)))
    except (OSError, TypeError):
        return ""


def _uses(parts: Mapping[str, Any]) -> Iterator[_Use]:
    for hooks in (torch_modules._global_forward_pre_hooks, torch_modules._global_forward_hooks):
        for hook in hooks.values():
            yield from _unwrapped("a hook on all modules", hook, True)
    for own in _classes(parts):
        for name, value in vars(own).items():
            code = value.__func__ if isinstance(value, staticmethod | classmethod) else value
            if _may_compute(name, code):
                place = f"{own.__qualname__}.{name}"
                yield from _unwrapped(place, code, inspect.isfunction(code) or name == "forward")
    for path, part in parts.items():
        attributes = getattr(part, "__dict__", {})
        for kind in ("_forward_pre_hooks", "_forward_hooks"):
            for hook in attributes.get(kind, {}).values():
                yield from _unwrapped(f"a hook on {path}", hook, True)
        for name, value in attributes.items():
            if _may_compute(name, value):
                is_method = inspect.isfunction(getattr(type(part), name, None))
                yield from _unwrapped(f"{path}.{name}", value, is_method)


def _may_compute(name: str, value: Any) -> bool:
    """Trainers patch how weights are loaded, and the result of that is in the tensors."""
    if not callable(value) or isinstance(value, type):
        return False
    if isinstance(value, nn.Module) and name != "forward":
        return False
    is_special = name.startswith("__") and name != "__call__"
    return not (is_special or {"load", "loader", "loading"} & set(name.split("_")))


def _unwrapped(place: str, code: Any, is_method: bool) -> Iterator[_Use]:
    """The callable, and all that it is known to wrap."""
    for _ in range(_MAX_WRAPPERS):
        if inspect.ismethod(code):
            code = code.__func__
        elif isinstance(code, functools.partial):
            code = code.func
        else:
            yield _Use(place, code, is_method)
            if (code := inspect.getattr_static(code, "__wrapped__", None)) is None:
                return
