"""Import a package's members on first use, so that packing and the command line do not pay for importing torch."""

from collections.abc import Callable, Mapping
from importlib import import_module


def create_module_getattr(package_name: str, modules_by_name: Mapping[str, str]) -> Callable[[str], object]:
    """Return a module-level `__getattr__` for `package_name`.

    `modules_by_name` maps each attribute to the module that defines it. A submodule maps to its own path.
    """

    def get_attribute(name: str) -> object:
        if name not in modules_by_name:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        module = import_module(modules_by_name[name])
        return module if module.__name__ == f"{package_name}.{name}" else getattr(module, name)

    return get_attribute
