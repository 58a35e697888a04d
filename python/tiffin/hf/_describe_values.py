"""Describes Python values, functions and classes as text. Equal text means equal results."""

import copyreg
import enum
import functools
import hashlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch

from tiffin.hf import _code
from tiffin.hf._reuse import Bypass

_MAX_VALUES = 1 << 22
_SCALARS = frozenset(_code.SCALARS)
_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType)
# What `abc` and `torch.autograd.Function` add to a class.
_GENERATED_MEMBERS = {"_abc_impl", "_backward_cls"}
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


class ValueDescriber:
    """One traversal of an object graph. A subclass adds tensors and layers.

    Remote and user code is described with everything that it refers to. Installed code is only
    named, and is collected for `InstalledCode`.
    """

    def __init__(self, has_salt: bool) -> None:
        self.classes: dict[type, None] = {}
        self.functions: dict[CodeType, FunctionType] = {}
        self.names: set[str] = set()  # The names that remote or user code may read.
        self.has_custom_code = False
        self.place = "the model"  # The traversal's current location, for messages.
        self._has_salt = has_salt
        self._is_in_hook = False
        self._count = 0
        # Each value is kept alive, so that its id cannot be reused.
        self._seen: dict[tuple[int, bool], tuple[Any, str]] = {}

    def describe(self, value: Any) -> str:
        if type(value) in _SCALARS:
            return repr(value)
        self._count += 1
        if self._count > _MAX_VALUES:
            raise Bypass(f"the model refers to more than {_MAX_VALUES} Python objects")
        if type(value) is tuple:
            return f"({','.join(map(self.describe, value))})"
        if isinstance(value, enum.Enum | torch.dtype | torch.Size):
            return repr(value)
        if isinstance(value, torch.device):
            return value.type
        key = id(value), self._is_in_hook
        if key not in self._seen:
            self._seen[key] = value, "cycle"
            text = self._describe_object(value)
            self._seen[key] = value, text if len(text) < 128 else digest(text)
        return self._seen[key][1]

    def describe_fields(self, fields: Iterable[tuple[str, Any]]) -> str:
        """Sorts the fields by name, so the names must be distinct."""
        return ",".join([f"{name}={self.describe(value)}" for name, value in sorted(fields)])

    def describe_hook(self, hook: Any, reason: str) -> str:
        """A hook or a patch can do anything, so it is accepted only under the caller's salt.

        The key still covers its code, and the numbers and tensors that it refers to. It omits
        lists, and tensors in dictionaries, since that is where hooks collect their observations.
        """
        self._require_salt(reason)
        self.has_custom_code = True
        return self._within_hook(True, lambda: self.describe(hook))

    def _within_hook(self, is_in_hook: bool, describe: Callable[[], str]) -> str:
        before, self._is_in_hook = self._is_in_hook, is_in_hook
        try:
            return describe()
        finally:
            self._is_in_hook = before

    def _require_salt(self, reason: str) -> None:
        if not self._has_salt:
            raise Bypass(f"{reason}; if a salt names what it does, give CachedModel that salt")

    def _describe_object(self, value: Any) -> str:
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, dict) and self._is_in_hook:
            return self._describe_dict({k: v for k, v in value.items() if type(v) in _SCALARS})
        if isinstance(value, list | set) and self._is_in_hook:
            return "collection"
        if type(value) is list:
            return f"[{','.join(map(self.describe, value))}]"
        if type(value) is dict:
            return self._describe_dict(value)
        if type(value) in (set, frozenset):
            return f"{{{','.join(map(self.describe, sorted(value, key=repr)))}}}"
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, functools.partial):
            keywords = self.describe_fields(value.keywords.items())
            return f"partial{self.describe((value.func, value.args))}{keywords}"
        if (function := _code.inner_function(value)) is not value:
            return self.describe(function)
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        return self._describe_instance(value)

    def _describe_dict(self, items: Mapping[Any, Any]) -> str:
        # A dictionary's order often depends on the process, or on the file that it was read from.
        pairs = sorted(items.items(), key=lambda pair: repr(pair[0]))
        return f"{{{','.join([f'{self.describe(k)}:{self.describe(v)}' for k, v in pairs])}}}"

    def _describe_instance(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, BuiltinFunctionType):
            owner = value.__self__
            bound = "" if isinstance(owner, ModuleType | type) else self.describe(owner)
            return f"{value.__module__}.{value.__qualname__}{bound}"
        if isinstance(value, ModuleType):
            return (
                f"module {value.__name__}"
                if _code.package_of(value)
                else self._describe_module(value)
            )
        if kind.__name__ == "ScriptFunction":
            return str(value.inlined_graph.str(print_source_ranges=False))
        if isinstance(value, (*_DESCRIPTORS, *_OPERATORS)):
            return str(value)
        if isinstance(value, logging.Logger) or kind.__module__ == "typing":
            return kind.__name__
        if self._is_in_hook and hasattr(value, "__dict__"):
            return self.describe(kind) + self.describe_fields(vars(value).items())
        try:
            # The pickle protocol either gives an object's whole state, or raises.
            reducer: Any = copyreg.dispatch_table.get(kind)
            parts = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # The reducer runs the object's own code.
            self._require_salt(
                f"{self.place} refers to a {kind.__name__}, whose state cannot be read"
            )
            return self.describe(kind)
        if not isinstance(parts, str):
            parts = (*parts[1:3], *(tuple(items or ()) for items in parts[3:5]))
        return self.describe((kind, parts))

    def _describe_module(self, module: ModuleType) -> str:
        """Describe all of a user's module that is held as a value, since any of it may be used."""
        names = [name for name in vars(module) if not name.startswith("__")]
        return self._describe_attributes(module, names, set())

    def _describe_class(self, kind: type) -> str:
        if package := _code.package_of(kind):
            self.classes[kind] = None
            return f"{kind.__module__}.{kind.__qualname__} {package.version}"
        self.has_custom_code = True
        # A layer's constructor is covered by the attributes that it set.
        skipped = _GENERATED_MEMBERS | (
            {"__init__"} if issubclass(kind, torch.nn.Module) else set()
        )
        members = [
            (name, value)
            for name, value in vars(kind).items()
            if name not in skipped and (not name.startswith("__") or _is_custom_function(value))
        ]
        return f"{kind.__qualname__}{self.describe(kind.__bases__)}{self.describe_fields(members)}"

    def _describe_function(self, function: FunctionType) -> str:
        code, package = function.__code__, _code.package_of(function)
        if package and package.name == "torch" and hasattr(function, "_torchdynamo_orig_callable"):
            return f"compiled {self.describe(function._torchdynamo_orig_callable)}"
        closure = _code.closure_of(function)
        if package:
            self.functions[code] = function
            if "<locals>" not in function.__qualname__:
                # A decorator's closure holds bookkeeping besides the wrapped function.
                closure = {name: value for name, value in closure.items() if callable(value)}
            return f"{package} {_code.code_digest(code)} {self.describe_fields(closure.items())}"
        self.has_custom_code = True
        parts = [
            _code.code_digest(code),
            self.describe(function.__defaults__),
            self.describe_fields((function.__kwdefaults__ or {}).items()),
            self.describe_fields(vars(function).items()),
            self._describe_references(function, closure),
        ]
        return " ".join(parts)

    def _describe_references(self, function: FunctionType, closure: dict[str, Any]) -> str:
        scope, names = function.__globals__, _code.names_in(function.__code__)
        self.names.update(names)
        read, imported = _code.globals_and_imports(function.__code__)
        references = {name: scope[name] for name in read if name in scope} | closure
        for name in imported:
            absolute = importlib.util.resolve_name(name, scope.get("__package__") or "__main__")
            references[f"import {name}"] = sys.modules.get(absolute)
        if "environ" in names or "getenv" in names:
            references |= {f"${name}": os.environ.get(name) for name in names}
        return ",".join(
            self._describe_attributes(value, names, set())
            if isinstance(value, ModuleType)
            else self.describe(value)
            for _, value in sorted(references.items())
        )

    def _describe_attributes(self, module: ModuleType, names: Iterable[str], seen: set[int]) -> str:
        """Describe those attributes of a module that are among `names`."""
        package, scope = _code.package_of(module), vars(module)
        parts = [module.__name__ if package else ""]
        if id(module) in seen or (package and package.name == "python"):
            return parts[0]
        seen.add(id(module))
        for name in names:
            value = scope.get(name)
            if isinstance(value, ModuleType):
                parts.append(self._describe_attributes(value, names, seen))
            elif value is not None and (package is None or callable(value)):
                parts.append(f"{name}={self.describe(value)}")
        return ",".join(parts)


def _is_custom_function(value: Any) -> bool:
    function = _code.inner_function(value)
    return isinstance(function, FunctionType) and _code.package_of(function) is None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
