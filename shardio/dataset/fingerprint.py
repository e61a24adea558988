"""Hash a callable with all the code and data that it can reach, so that its results can be cached between runs.

User code is hashed by value. The standard library and a few known packages are hashed by name and version, and their
objects by pickled state. Anything else that a result could depend on, such as a file, raises `FingerprintError`.
No hash depends on memory addresses, file paths or `PYTHONHASHSEED`, so all processes compute the same one.
"""

import copyreg
import dis
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cached_property
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from xxhash import xxh3_128

# User code may call these, because their functions depend only on their arguments.
_PURE_PACKAGES = {
    *("builtins", "abc", "bisect", "codecs", "collections", "copy", "dataclasses", "enum", "functools", "hashlib"),
    *("heapq", "html", "itertools", "json", "logging", "math", "operator", "re", "string", "struct", "typing"),
    *("unicodedata", "zlib", "numpy", "regex", "torch"),
}
# User code may hold objects of these too, because their pickled state includes the vocabulary.
_KNOWN_PACKAGES = {
    *_PURE_PACKAGES,
    *sys.stdlib_module_names,
    "nemo",
    "sentencepiece",
    "tiktoken",
    "tokenizers",
    "transformers",
}
# Built-ins, and attributes of pure packages and of known objects, that read files, the clock or a global RNG, or look
# up code at run time.
_IMPURE_NAMES = {
    *("open", "input", "eval", "exec", "globals", "__import__", "read_text", "read_bytes", "load", "Load"),
    *("loadtxt", "genfromtxt", "fromfile", "memmap", "from_file", "from_pretrained"),
    *("exists", "is_file", "is_dir", "stat", "glob", "iterdir", "now", "today"),
    *("random", "rand", "randn", "randint", "randperm", "bernoulli", "multinomial", "normal", "distributed"),
}
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SCALAR_TYPES = {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes}
_PICKLE_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")
_CONSTRUCTORS = ("__init__", "__post_init__")
_PICKLE_PROTOCOL = 4


class FingerprintError(Exception):
    """A value depends on something whose changes cannot be detected."""


class _InstanceType(NamedTuple):
    """The class of an existing object. Its constructors are irrelevant, because the object's state is hashed."""

    value: type


def fingerprint_value(value: Any) -> str:
    """Return a hash that changes whenever the behavior of `value` can.

    Raises:
        FingerprintError: If that cannot be guaranteed. An object that cannot be pickled raises its own exception.
    """
    digest = xxh3_128(sys.version.encode())
    visited: dict[Any, tuple[int, Any]] = {}  # It holds each object, so that no id is reused.
    stack = [value]
    while stack:
        item = stack.pop()
        key = (id(item.value),) if type(item) is _InstanceType else id(item)
        if type(item) in _SCALAR_TYPES:
            digest.update(f"{item!r},".encode())
        elif key in visited:
            digest.update(f"@{visited[key][0]},".encode())
        else:
            if type(item) not in (tuple, frozenset, CodeType):  # Whether equal constants are shared can vary.
                visited[key] = (len(visited), item)
            parts = _list_parts(item)
            digest.update(f"{type(item).__name__}[{len(parts)}],".encode())
            stack += parts
    return digest.hexdigest()


def _list_parts(value: Any) -> list[Any]:
    """Return the values that determine the behavior of `value`."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return [*value, *value.values()]
    if type(value) in (set, frozenset):
        return sorted(map(fingerprint_value, value))
    match value:
        case CodeType():
            signature = [value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames]
            return [*signature, value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
        case FunctionType():
            return _list_function_parts(value)
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget, value.fset]
        case cached_property():
            return [value.func]
        case MemberDescriptorType():
            return [value.__name__]
        case _InstanceType():
            return _list_class_parts(value.value, is_instantiated=False)
        case type():
            return _list_class_parts(value, is_instantiated=True)
        case ModuleType():
            return [value.__name__, _require_library(value)]
        case BuiltinFunctionType():
            return [value.__qualname__, _require_library(value), value.__self__]
    return _list_object_parts(value)


def _list_function_parts(function: FunctionType) -> list[Any]:
    closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
    if library := _find_library(function):  # If it is a decorator's wrapper, its closure holds the user's function.
        return [function.__code__.co_qualname, library, closure_values]
    global_names = dict.fromkeys(_iterate_global_names(function.__code__))
    used_globals = {name: function.__globals__[name] for name in global_names if name in function.__globals__}
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for value in (*used_globals.values(), *closure_values, *defaults):
        is_code = isinstance(value, ModuleType | type | FunctionType | BuiltinFunctionType)
        library = _find_library(value) if is_code else None
        if library and library[0].lstrip("_") not in _PURE_PACKAGES:
            raise FingerprintError(f"{function.__qualname__} uses {value.__name__}")
    return [function.__code__, defaults, closure_values, used_globals, vars(function)]


def _iterate_global_names(code: CodeType) -> Iterator[str]:
    if impure_names := _IMPURE_NAMES.intersection(code.co_names):
        raise FingerprintError(f"{code.co_qualname} uses {min(impure_names)}")
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            raise FingerprintError(f"{code.co_qualname} imports {instruction.argval} when it is called")
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_global_names(constant)


def _list_class_parts(class_: type, is_instantiated: bool) -> list[Any]:
    if library := _find_library(class_):
        return [class_.__module__, class_.__qualname__, library]
    members = {
        name: member
        for name, member in vars(class_).items()
        if (callable(member) or not name.startswith(("__", "_abc_")))
        and not name.startswith("__annotate")
        and (is_instantiated or name not in _CONSTRUCTORS)
    }
    parents = [*class_.__bases__, type(class_)]
    return [class_.__name__, members, parents if is_instantiated else list(map(_InstanceType, parents))]


def _list_object_parts(value: Any) -> list[Any]:
    class_ = type(value)
    if hasattr(value, "__objclass__") and not hasattr(value, "__dict__"):  # A method of an extension type.
        return [value.__qualname__, _require_library(value)]
    # A user's own pickling can omit state. The pickle of a tensor contains its address, and ranks differ in `environ`.
    has_library_pickling = all(_find_library(getattr(class_, name)) for name in _PICKLE_METHODS)
    if not has_library_pickling or value is os.environ or class_.__module__ == "torch":
        raise FingerprintError(f"it holds a {class_.__qualname__}")
    reduce = copyreg.dispatch_table.get(class_)
    reduced = reduce(value) if reduce else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduced, str):  # It is pickled by name, as the result of `lru_cache` is.
        wrapped = getattr(value, "__wrapped__", None)
        return [reduced, _require_library(value) if wrapped is None else wrapped]
    constructor, arguments, *state = reduced
    parts = [_InstanceType(class_) if part is class_ else part for part in (class_, constructor, *arguments)]
    return parts + [list(part) if isinstance(part, Iterator) else part for part in state]


def _require_library(value: Any) -> tuple[str, str]:
    library = _find_library(value)
    if not library:
        raise FingerprintError(f"it uses {value!r:.80}")
    return library


def _find_library(value: Any) -> tuple[str, str] | None:
    """Return the name and version of the known package that defines the module, class or function `value`."""
    if isinstance(value, FunctionType):  # `functools.wraps` overwrites `__module__`.
        module_name = value.__globals__.get("__name__")
    elif isinstance(value, ModuleType):
        module_name = value.__name__
    else:
        owner = value if isinstance(value, type) else getattr(value, "__objclass__", value)
        module_name = getattr(owner, "__module__", None) or type(getattr(value, "__self__", value)).__module__
    package_name = str(module_name).partition(".")[0]
    package = sys.modules.get(package_name)
    if package is None or package_name not in _KNOWN_PACKAGES:
        return None
    # An editable checkout, or a user's module with the same name, can change without a new version.
    path = getattr(package, "__file__", None)
    if path and not path.startswith(_LIBRARY_DIRECTORIES):
        return None
    return package_name, "" if package_name in sys.stdlib_module_names else package.__version__
