"""Identifies the code of installed packages that a model runs, and finds what has patched it.

Code is identified by its bytecode, which is what was loaded, and never by a file, which may have
changed since.
"""

import contextlib
import dis
import functools
import hashlib
import re
import sys
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

SCALARS = (type(None), bool, int, float, complex, str, bytes)
# These replace each other's methods in the normal course of loading a model.
_FRAMEWORKS = {
    "accelerate",
    "compressed_tensors",
    "huggingface_hub",
    "kernels",
    "peft",
    "torch",
    "transformers",
}
_HUB_KERNEL = re.compile(r"/snapshots/(\w+)/build/")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_ENTRY_POINTS = {
    "__call__",
    "__getattr__",
    "_prepare_position_ids_for_generation",
    "forward",
    "prepare_inputs_for_generation",
}
_CACHED_CODES = 1 << 14
_CACHED_MODELS = 8


class Package(NamedTuple):
    name: str
    version: str

    @property
    def is_framework(self) -> bool:
        return self.name in _FRAMEWORKS or self.name == "python"


def package_of(thing: Any) -> Package | None:
    """The package that defines a function, class or module. None for remote or a user's code."""
    if isinstance(thing, FunctionType):
        # A decorator copies `__module__` from the function that it wraps.
        return _package_named(thing.__globals__.get("__name__"))
    return _package_named(thing.__name__ if isinstance(thing, ModuleType) else thing.__module__)


@functools.lru_cache(_CACHED_CODES)
def _package_named(module: str | None) -> Package | None:
    name = (module or "__main__").partition(".")[0]
    # A mock does whatever its user has told it to.
    if name in ("__main__", "unittest"):
        return None
    if name in sys.stdlib_module_names or name == "typing_extensions":
        return Package("python", "")
    top = vars(sys.modules[name]) if name in sys.modules else {}
    file = top.get("__file__") or ""
    if revision := _HUB_KERNEL.search(file):
        return Package("kernels", revision[1])
    if name in _FRAMEWORKS or _INSTALLED.search(file):
        return Package(name, str(top.get("__version__")))
    return None


def _with_nested(code: CodeType) -> list[CodeType]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *(inner for outer in nested for inner in _with_nested(outer))]


@functools.lru_cache(_CACHED_CODES)
def code_digest(code: CodeType) -> str:
    """It does not depend on the file's path or on line numbers."""
    facts = [
        (
            (of.co_code, getattr(of, "co_exceptiontable", b""), of.co_argcount),
            (of.co_names, of.co_varnames, of.co_freevars),
            [_constant(value) for value in of.co_consts if not isinstance(value, CodeType)],
        )
        for of in _with_nested(code)
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _constant(value: object) -> object:
    # A set's order depends on the process.
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


@functools.lru_cache(_CACHED_CODES)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Every global and attribute that the code may read, also through `getattr`."""
    names = (name for of in _with_nested(code) for name in (*of.co_names, *of.co_consts))
    return tuple(sorted({name for name in names if isinstance(name, str) and name.isidentifier()}))


@functools.lru_cache(_CACHED_CODES)
def globals_and_imports(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that the code reads, and the modules that it imports, such as ".helpers"."""
    read, imported = set(), set()
    for of in _with_nested(code):
        steps = [step for step in dis.get_instructions(of) if step.opname != "EXTENDED_ARG"]
        for number, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                read.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                imported.add("." * steps[number - 2].argval + step.argval)
    return sorted(read), sorted(imported)


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def inner_function(value: Any) -> Any:
    """The function inside a method, a property or a cache. Anything else is returned as it is."""
    if isinstance(value, MethodType | staticmethod | classmethod):
        return inner_function(value.__func__)
    if isinstance(value, property):
        return inner_function(value.fget)
    if isinstance(value, functools.cached_property):
        return inner_function(value.func)
    if isinstance(value, functools._lru_cache_wrapper):
        return inner_function(value.__wrapped__)
    return value


class InstalledCode:
    """All installed code that some classes and functions can reach.

    It follows the names in the bytecode through the packages that define those classes. It goes
    no further into PyTorch than its layers' methods and the functions that they name. That takes
    a while, so it also records where it found each thing, and can tell quickly if one was replaced.
    """

    def __init__(
        self, classes: Iterable[type], functions: Iterable[FunctionType], names: Iterable[str]
    ) -> None:
        # Remote or a user's code that has taken the place of installed code, with that place.
        self.patches: list[tuple[str, Any]] = []
        self._facts: set[str] = set()
        self._bindings: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._codes: dict[FunctionType, CodeType] = {}
        self._entered: set[FunctionType] = set()
        self._waiting: list[FunctionType] = list(functions)
        self._members: dict[type, Mapping[str, Any]] = {}
        self._names = {*_ENTRY_POINTS, *names}
        classes = list(classes)
        packages = filter(None, map(package_of, classes))
        self._followed = {"transformers", *(of.name for of in packages)} - {"python", "torch"}
        for owner in (*classes, torch.Tensor):
            self._add_class(owner)
        while self._read_members() or self._waiting:
            while self._waiting:
                self._enter(self._waiting.pop())
        self._sizes = list(map(len, self._members.values()))
        self.digest = hashlib.sha256("\n".join(sorted(self._facts)).encode()).hexdigest()

    def is_current(self) -> bool:
        return (
            all(space.get(name) is value for space, name, value in self._bindings.values())
            and all(function.__code__ is code for function, code in self._codes.items())
            # A new method hides that of a base class.
            and list(map(len, self._members.values())) == self._sizes
        )

    def _add_class(self, owner: type) -> None:
        for base in owner.__mro__:
            package = package_of(base)
            if base not in self._members and package and package.name != "python":
                self._members[base] = vars(base)

    def _bind(self, space: Mapping[str, Any], name: str) -> bool:
        """Remember what the name stands for. False if that was done before."""
        is_new = (id(space), name) not in self._bindings
        self._bindings[id(space), name] = space, name, space[name]
        return is_new

    def _read_members(self) -> bool:
        """Note the members that any entered code names. False if there were no new ones."""
        found = False
        for owner, members in list(self._members.items()):
            # A constructor's work is in the attributes that it has left.
            for name in (self._names | {"generate"}).intersection(members) - {"__init__"}:
                if self._bind(members, name):
                    found = True
                    self._note_member(owner, name, inner_function(members[name]))
        return found

    def _note_member(self, owner: type, name: str, value: Any) -> None:
        place = f"{owner.__qualname__}.{name}"
        if isinstance(value, FunctionType):
            package, home = package_of(value), package_of(owner)
            if package is None or (home and home.is_framework and not package.is_framework):
                self.patches.append((place, value))
                return
            if name != "generate":
                self._waiting.append(value)
        elif isinstance(value, SCALARS) and not name.startswith("_"):
            self._facts.add(f"{place} {value!r}")
        self._note(place, value)

    def _enter(self, function: FunctionType) -> None:
        if function in self._entered:
            return
        self._entered.add(function)
        space, names = function.__globals__, names_in(function.__code__)
        self._names.update(names)
        for name in names:
            value = space.get(name)
            if isinstance(value, ModuleType):
                self._bind(space, name)
                self._note_attributes(value, names, set())
            elif name in space and self._bind(space, name):
                self._note(f"{space.get('__name__')}.{name}", value)
                if isinstance(value, SCALARS) and ".models." in space.get("__name__", ""):
                    self._facts.add(f"{space['__name__']}.{name} {value!r}")

    def _note_attributes(self, module: ModuleType, names: tuple[str, ...], seen: set[int]) -> None:
        package = package_of(module)
        if id(module) in seen or package is None or package.name == "python":
            return
        seen.add(id(module))
        space = vars(module)
        for name in names:
            value = space.get(name)
            if isinstance(value, ModuleType):
                if not name.startswith("_"):
                    self._note_attributes(value, names, seen)
            elif callable(value) and self._bind(space, name):
                self._note(f"{module.__name__}.{name}", value)

    def _note(self, place: str, value: Any) -> None:
        value = inner_function(value)
        if isinstance(value, functools.partial | functools.partialmethod):
            arguments = [*value.args, *value.keywords.values()]
            self._facts.add(f"{place} {[of for of in arguments if isinstance(of, SCALARS)]}")
            for inner in (value.func, *arguments):
                self._note(place, inner)
        elif isinstance(value, BuiltinFunctionType):
            if not place.endswith(f".{value.__name__}"):
                self._facts.add(f"{place} {value.__name__}")
        elif callable(value):
            self._note_callable(place, value)

    def _note_callable(self, place: str, value: Any) -> None:
        defined = value if isinstance(value, FunctionType | type) else type(value)
        package = package_of(defined)
        if package is None:
            self.patches.append((place, value))
            return
        # Which of a framework's other functions are there depends on what has been imported.
        is_in_place = f".{place}".endswith(f".{defined.__qualname__}") or defined is not value
        if not (is_in_place and package.is_framework) or package.name in self._followed:
            code = code_digest(defined.__code__) if isinstance(defined, FunctionType) else ""
            self._facts.add(f"{place} {package} {defined.__qualname__} {code}")
        if isinstance(defined, FunctionType):
            self._note_function(defined, package)
        elif package.name in self._followed or isinstance(value, torch.nn.Module):
            self._add_class(defined)

    def _note_function(self, function: FunctionType, package: Package) -> None:
        if package.name in self._followed:
            self._waiting.append(function)
        if function in self._codes:
            return
        self._codes[function] = function.__code__
        # A decorator has the function that it wraps in its closure.
        for value in closure_of(function).values():
            self._note(function.__qualname__, value)


def installed_code(
    classes: Iterable[type], functions: Iterable[FunctionType], names: Iterable[str]
) -> InstalledCode:
    """What these reach now. The search is repeated only if something has been replaced."""
    roots = frozenset(classes), frozenset(functions), frozenset(names)
    if not _search(*roots).is_current():
        _search.cache_clear()
    return _search(*roots)


_search = functools.lru_cache(_CACHED_MODELS)(InstalledCode)
