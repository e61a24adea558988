"""`shardio.transforms` and `shardio.collators` import torch only when a member that requires it is used."""

import subprocess
import sys

import pytest

from shardio import collators, transforms

parametrize_packages = pytest.mark.parametrize("package", [transforms, collators], ids=["transforms", "collators"])


def list_imported_modules(code):
    """Run `code` in a new interpreter, and return the names in its `sys.modules`."""
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


@pytest.mark.parametrize(
    "code",
    [
        "import shardio.transforms; dir(shardio.transforms)",
        "from shardio.transforms import Speed, Truncate, Windows, Concatenate",
        "from shardio.transforms import Batch, Context, Transform",
        "import shardio.collators; dir(shardio.collators)",
    ],
)
def test_import_does_not_load_torch(code):
    assert "torch" not in list_imported_modules(code)


def test_padded_module_is_imported_on_attribute_access():
    assert "torch" in list_imported_modules("import shardio.transforms; shardio.transforms.padded.pad_right")
    assert "padded" in dir(transforms)


@parametrize_packages
def test_every_exported_name_resolves_and_is_listed_by_dir(package):
    for name in package.__all__:
        assert callable(getattr(package, name))
        assert name in dir(package)


@parametrize_packages
def test_unknown_name_raises_attribute_error(package):
    with pytest.raises(AttributeError, match=f"'{package.__name__}' has no attribute 'Unknown'"):
        _ = package.Unknown
