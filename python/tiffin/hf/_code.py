"""Identifies the installed code that a model runs, and detects patches to it.

Code is identified by its loaded bytecode, and never by its file, which may have changed since.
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
# These packages patch each other's methods in the normal course of loading a model.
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
    """The `repr` of this class is hashed into keys."""

    name: str
    version: str

    @property
    def is_framework(self) -> bool:
        return self.name in _FRAMEWORKS or self.name == "python"


def package_of(thing: Any) -> Package | None:
    """The package that defines a function, class or module. None for remote or user code."""
    if isinstance(thing, FunctionType):
        # A decorator copies `__module__` from the function that it wraps.
        return _package_named(thing.__globals__.get("__name__"))
    return _package_named(thing.__name__ if isinstance(thing, ModuleType) else thing.__module__)


@functools.lru_cache(_CACHED_CODES)
def _package_named(module: str | None) -> Package | None:
    name = (module or "__main__").partition(".")[0]
    # A mock's behaviour is defined by its user.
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
    """The digest does not depend on the file's path or on line numbers."""
    parts = [
        (
            (each.co_code, getattr(each, "co_exceptiontable", b""), each.co_argcount),
            (each.co_names, each.co_varnames, each.co_freevars),
            [_constant(value) for value in each.co_consts if not isinstance(value, CodeType)],
        )
        for each in _with_nested(code)
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _constant(value: object) -> object:
    # A set's order differs between processes.
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


@functools.lru_cache(_CACHED_CODES)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Every global and attribute that the code may read, also through `getattr`."""
    names = (name for each in _with_nested(code) for name in (*each.co_names, *each.co_consts))
    return tuple(sorted({name for name in names if isinstance(name, str) and name.isidentifier()}))


@functools.lru_cache(_CACHED_CODES)
def globals_and_imports(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that the code reads, and the modules that it imports, such as ".helpers"."""
    read, imported = set(), set()
    for each in _with_nested(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                read.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                imported.add("." * steps[index - 2].argval + step.argval)
    return sorted(read), sorted(imported)


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def inner_function(value: Any) -> Any:
    """Unwrap a method, property or cached function. Any other value is returned unchanged."""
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
    """A digest of all installed code that is reachable from some classes and functions.

    The search follows the names in the bytecode through the packages that define the classes. In
    PyTorch it stops at the layers' methods and the functions that they name. The search is slow, so
    it records each binding that it visits, and `is_current` checks those quickly.
    """

    def __init__(
        self, classes: Iterable[type], functions: Iterable[FunctionType], names: Iterable[str]
    ) -> None:
        # Remote or user code that has replaced installed code, with the name that it replaced.
        self.patches: list[tuple[str, Any]] = []
        self._lines: set[str] = set()
        self._bindings: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._codes: dict[FunctionType, CodeType] = {}
        self._entered: set[FunctionType] = set()
        self._pending: list[FunctionType] = list(functions)
        self._members: dict[type, Mapping[str, Any]] = {}
        self._names = {*_ENTRY_POINTS, *names}
        classes = list(classes)
        packages = filter(None, map(package_of, classes))
        self._followed = {"transformers", *(each.name for each in packages)} - {"python", "torch"}
        for owner in (*classes, torch.Tensor):
            self._add_class(owner)
        while self._read_members() or self._pending:
            while self._pending:
                self._enter(self._pending.pop())
        self._sizes = list(map(len, self._members.values()))
        self.digest = hashlib.sha256("\n".join(sorted(self._lines)).encode()).hexdigest()

    def is_current(self) -> bool:
        return (
            all(scope.get(name) is value for scope, name, value in self._bindings.values())
            and all(function.__code__ is code for function, code in self._codes.items())
            # An added method may shadow that of a base class.
            and list(map(len, self._members.values())) == self._sizes
        )

    def _add_class(self, owner: type) -> None:
        for base in owner.__mro__:
            package = package_of(base)
            if base not in self._members and package and package.name != "python":
                self._members[base] = vars(base)

    def _bind(self, scope: Mapping[str, Any], name: str) -> bool:
        """Record the name's current value. Returns False if it was already recorded."""
        is_new = (id(scope), name) not in self._bindings
        self._bindings[id(scope), name] = scope, name, scope[name]
        return is_new

    def _read_members(self) -> bool:
        """Visit the class members that the visited code names. False if there were no new ones."""
        found = False
        for owner, members in list(self._members.items()):
            # A constructor's effect is covered by the attributes that it set.
            for name in (self._names | {"generate"}).intersection(members) - {"__init__"}:
                if self._bind(members, name):
                    found = True
                    self._visit_member(owner, name, inner_function(members[name]))
        return found

    def _visit_member(self, owner: type, name: str, value: Any) -> None:
        place = f"{owner.__qualname__}.{name}"
        if isinstance(value, FunctionType):
            package, owner_package = package_of(value), package_of(owner)
            if package is None or (
                owner_package and owner_package.is_framework and not package.is_framework
            ):
                self.patches.append((place, value))
                return
            if name != "generate":
                self._pending.append(value)
        elif isinstance(value, SCALARS) and not name.startswith("_"):
            self._lines.add(f"{place} {value!r}")
        self._visit(place, value)

    def _enter(self, function: FunctionType) -> None:
        if function in self._entered:
            return
        self._entered.add(function)
        scope, names = function.__globals__, names_in(function.__code__)
        self._names.update(names)
        for name in names:
            value = scope.get(name)
            if isinstance(value, ModuleType):
                self._bind(scope, name)
                self._visit_attributes(value, names, set())
            elif name in scope and self._bind(scope, name):
                self._visit(f"{scope.get('__name__')}.{name}", value)
                if isinstance(value, SCALARS) and ".models." in scope.get("__name__", ""):
                    self._lines.add(f"{scope['__name__']}.{name} {value!r}")

    def _visit_attributes(self, module: ModuleType, names: tuple[str, ...], seen: set[int]) -> None:
        package = package_of(module)
        if id(module) in seen or package is None or package.name == "python":
            return
        seen.add(id(module))
        scope = vars(module)
        for name in names:
            value = scope.get(name)
            if isinstance(value, ModuleType):
                if not name.startswith("_"):
                    self._visit_attributes(value, names, seen)
            elif callable(value) and self._bind(scope, name):
                self._visit(f"{module.__name__}.{name}", value)

    def _visit(self, place: str, value: Any) -> None:
        value = inner_function(value)
        if isinstance(value, functools.partial | functools.partialmethod):
            arguments = [*value.args, *value.keywords.values()]
            self._lines.add(f"{place} {[each for each in arguments if isinstance(each, SCALARS)]}")
            for inner in (value.func, *arguments):
                self._visit(place, inner)
        elif isinstance(value, BuiltinFunctionType):
            if not place.endswith(f".{value.__name__}"):
                self._lines.add(f"{place} {value.__name__}")
        elif callable(value):
            self._visit_callable(place, value)

    def _visit_callable(self, place: str, value: Any) -> None:
        defined = value if isinstance(value, FunctionType | type) else type(value)
        package = package_of(defined)
        if package is None:
            self.patches.append((place, value))
            return
        # Skip a framework's unpatched functions, whose presence depends on what has been imported.
        is_in_place = f".{place}".endswith(f".{defined.__qualname__}") or defined is not value
        if not (is_in_place and package.is_framework) or package.name in self._followed:
            code = code_digest(defined.__code__) if isinstance(defined, FunctionType) else ""
            self._lines.add(f"{place} {package} {defined.__qualname__} {code}")
        if isinstance(defined, FunctionType):
            self._visit_function(defined, package)
        elif package.name in self._followed or isinstance(value, torch.nn.Module):
            self._add_class(defined)

    def _visit_function(self, function: FunctionType, package: Package) -> None:
        if package.name in self._followed:
            self._pending.append(function)
        if function in self._codes:
            return
        self._codes[function] = function.__code__
        # A decorator holds the wrapped function in its closure.
        for value in closure_of(function).values():
            self._visit(function.__qualname__, value)


def installed_code(
    classes: Iterable[type], functions: Iterable[FunctionType], names: Iterable[str]
) -> InstalledCode:
    """Return the reachable code. The search is repeated only if a binding has changed."""
    roots = frozenset(classes), frozenset(functions), frozenset(names)
    if not _search(*roots).is_current():
        _search.cache_clear()
    return _search(*roots)


_search = functools.lru_cache(_CACHED_MODELS)(InstalledCode)
