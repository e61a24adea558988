"""The peers: other data loaders, each with its fastest settings.

Each module in `MODULES` defines:

- `write_corpus(directory, rows, shard_count)`, which writes manifest rows in the peer's format;
- `create_loader(url, worker_count, batch_seconds, storage_options, epoch_count)`, which returns the batches of
  that many shuffled epochs, from workers that persist between them;
- `SUPPORTS_S3`, which is true if `url` may be an S3 URL.
"""

import sys
from importlib import import_module
from types import ModuleType

MODULES = {
    "webdataset": f"{__name__}.webdataset",
    "Energon": f"{__name__}.energon",
    "LitData": f"{__name__}.litdata",
    "LitData, threads": f"{__name__}.litdata_threads",
    "Lhotse, indexed": f"{__name__}.lhotse_indexed",
}


def import_installed_peers() -> dict[str, ModuleType]:
    """Return the module of each peer whose package is installed, by the peer's name."""
    peers = {}
    for peer_name, module_name in MODULES.items():
        try:
            peers[peer_name] = import_module(module_name)
        except ImportError as error:
            print(f"  skipping {peer_name}: {error}", file=sys.stderr)
    return peers
