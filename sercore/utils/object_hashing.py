"""Cache keys for live Python objects, such as networks and losses, with the code that they run."""

import copyreg
import dis
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FunctionType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import numpy as np
import torch

from sercore.utils.cache import hash_values
from sercore.utils.source_hashing import get_library_version

_SCALARS = (NoneType, EllipsisType, bool, int, float, complex, str, bytes, torch.dtype)
_VERSIONED_LIBRARIES = {"numpy", "scipy", "timm", "torch", "torchvision"}
"""Their code is identified by name and version. Other third-party code is hashed as bytecode."""
_PURE_STANDARD_MODULES = {
    "abc", "builtins", "cmath", "collections", "contextlib", "copy", "copyreg", "dataclasses",
    "enum", "functools", "itertools", "math", "numbers", "operator", "types", "typing",
}  # fmt: skip
"""The rest of the standard library can read files, clocks or the environment."""
_IMPURE_FUNCTIONS = {
    "__import__", "eval", "exec", "from_file", "fromfile", "genfromtxt", "globals", "input",
    "load", "loadmat", "loadtxt", "memmap", "open",
}  # fmt: skip
_CLASS_METADATA = {
    "__annotate_func__", "__annotations__", "__annotations_cache__", "__dataclass_fields__",
    "__dataclass_params__", "__dict__", "__doc__", "__firstlineno__", "__orig_bases__",
    "__parameters__", "__repr__", "__slotnames__", "__type_params__", "__weakref__", "_abc_impl",
}  # fmt: skip


class UncacheableError(Exception):
    """An object's behaviour depends on something that no cache key can cover."""


def hash_object(value: object) -> str:
    """Hash everything reachable from `value`: attributes, tensors, bytecode and captured values.

    Captured values are a function's closure, its defaults and the globals that it reads.
    Raises `UncacheableError` if any of it cannot be hashed, or can read external state.

    Examples
    --------
    >>> hash_object(lambda x: x + 1) == hash_object(lambda x: x + 1) != hash_object(lambda x: x + 2)
    True
    """
    digest = hashlib.sha256(repr(sys.version_info[:2]).encode())
    # The references keep temporary objects alive, so that no id is reused.
    visited: dict[int, tuple[int, object]] = {}

    def visit(item: Any) -> None:
        if type(item) in _SCALARS:
            digest.update(f"{item!r}\0".encode())
        elif id(item) in visited:  # A cycle, or a shared layer.
            digest.update(f"#{visited[id(item)][0]}\0".encode())
        else:
            if type(item) not in (tuple, frozenset, CodeType):  # Their identity is arbitrary.
                visited[id(item)] = len(visited), item
            components = _list_components(item)
            digest.update(f"{type(item).__name__}({len(components)})".encode())
            for component in components:
                visit(component)

    try:
        visit(value)
    except Exception as error:  # A custom `__reduce_ex__` may raise anything.
        raise UncacheableError(str(error)) from error
    return digest.hexdigest()[:32]


def _list_components(value: Any) -> list[Any]:
    """Return the objects that determine the behaviour of `value`."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if type(value) in (set, frozenset):
        return sorted(value, key=hash_object)
    if isinstance(value, torch.Tensor):
        content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        layout = value.dtype, tuple(value.shape), value.requires_grad
        return [type(value), layout, hash_values(content), dict(vars(value))]
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return [hash_values(value)]
    if isinstance(value, CodeType):
        signature = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames
        return [signature, value.co_code, value.co_exceptiontable, value.co_names, value.co_consts]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        code = _identify_library_code(value.__globals__["__name__"], value.__code__.co_qualname)
        if not code:
            code = [value.__code__, [*_read_globals(value)], value.__dict__]
        return [code, captured, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, type):
        members = [item for item in vars(value).items() if item[0] not in _CLASS_METADATA]
        name = value.__qualname__
        return _identify_library_code(value.__module__, name) or [name, value.__bases__, members]
    if isinstance(value, ModuleType):
        return _require_library_code(value.__name__, "")
    if isinstance(value, BuiltinFunctionType):
        if not isinstance(value.__self__, ModuleType | NoneType):
            return [value.__name__, value.__self__]
        return _require_library_code(value.__module__, value.__name__)
    # Any other object is identified by its pickle reduction, as in `copy.deepcopy`.
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return _require_library_code(type(value).__module__, reduced)
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


def _identify_library_code(module: str, name: str) -> list[Any]:
    """Return the name and version of a library's definition, or [] for any other code."""
    library = module.partition(".")[0]
    if library in _VERSIONED_LIBRARIES and name not in _IMPURE_FUNCTIONS:
        return [module, name, get_library_version(library)]
    if library.lstrip("_") in _PURE_STANDARD_MODULES and name not in _IMPURE_FUNCTIONS:
        return [module, name]
    if library in _VERSIONED_LIBRARIES or library in sys.stdlib_module_names:
        raise UncacheableError(f"{module}.{name} can read external state.")
    return []


def _require_library_code(module: str, name: str) -> list[Any]:
    if not (identity := _identify_library_code(module, name)):
        raise UncacheableError(f"The code of {module}.{name} cannot be hashed.")
    return identity


def _read_globals(function: FunctionType) -> Iterator[object]:
    """Yield the globals that `function` reads; for `module.name`, that attribute's value."""
    for name, *attributes in _list_global_reads(function.__code__):
        value = eval(name, function.__globals__)  # Also resolves builtins and lazy imports.
        while attributes and isinstance(value, ModuleType):
            value = getattr(value, attributes.pop(0))
        yield value


@cache
def _list_global_reads(code: CodeType) -> list[list[str]]:
    """Return each global name that `code` loads, followed by the attributes taken from it."""
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    reads = []
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            raise UncacheableError(f"{code.co_qualname} imports {instruction.argval} when called.")
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            chain = takewhile(lambda item: item.opname == "LOAD_ATTR", instructions[index + 1 :])
            reads.append([item.argval for item in (instruction, *chain)])
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant.co_name != "__annotate__":
            reads += _list_global_reads(constant)
    return reads
