"""Pack speech into tar shards and stream it into training: exactly once, with equal step counts, and resumable."""

from typing import TYPE_CHECKING

from shardio.errors import (
    BadSampleError,
    CorpusError,
    CorruptIndexError,
    CorruptShardError,
    MapError,
    MissingPackageError,
    ResumeError,
    SettingsError,
    ShardioError,
    StorageError,
)
from shardio.lazy_imports import create_module_getattr

if TYPE_CHECKING:
    from shardio import collators, transforms
    from shardio.config import from_nemo_config, load_config
    from shardio.corpus.corpus import Corpus
    from shardio.corpus.operations.annotate import annotate
    from shardio.corpus.operations.delete import delete
    from shardio.corpus.operations.verify import verify
    from shardio.corpus.writer import Audio, Writer
    from shardio.dataset.audio_tokens import Subsampling
    from shardio.dataset.chat import Chat
    from shardio.dataset.config import Buckets, Fields, Tokens
    from shardio.dataset.filters import Keys
    from shardio.dataset.mix import Mix, Source
    from shardio.dataset.schedule import Schedule
    from shardio.dataset.token_counts import count_tokens
    from shardio.exporters.export import export
    from shardio.importers.options import ImportOptions
    from shardio.loading.dataset import Dataset
    from shardio.loading.device import use_expandable_segments
    from shardio.loading.loader import Loader
    from shardio.mapping.map_batches import map_batches
    from shardio.packing.pack import pack
    from shardio.packing.split import split
    from shardio.storage.options import RemoteOptions
    from shardio.tuning.batch_size_search import find_batch_sizes

__version__ = "0.2.0.dev0"

__all__ = [
    "Audio",
    "BadSampleError",
    "Buckets",
    "Chat",
    "Corpus",
    "CorpusError",
    "CorruptIndexError",
    "CorruptShardError",
    "Dataset",
    "Fields",
    "ImportOptions",
    "Keys",
    "Loader",
    "MapError",
    "MissingPackageError",
    "Mix",
    "RemoteOptions",
    "ResumeError",
    "Schedule",
    "SettingsError",
    "ShardioError",
    "Source",
    "StorageError",
    "Subsampling",
    "Tokens",
    "Writer",
    "annotate",
    "collators",
    "count_tokens",
    "delete",
    "export",
    "find_batch_sizes",
    "from_nemo_config",
    "load_config",
    "map_batches",
    "pack",
    "split",
    "transforms",
    "use_expandable_segments",
    "verify",
]

# These are imported on first use, so that packing and the command line do not import torch.
_LAZY_IMPORTS = {
    "Audio": "shardio.corpus.writer",
    "Buckets": "shardio.dataset.config",
    "Chat": "shardio.dataset.chat",
    "Corpus": "shardio.corpus.corpus",
    "Dataset": "shardio.loading.dataset",
    "Fields": "shardio.dataset.config",
    "ImportOptions": "shardio.importers.options",
    "Keys": "shardio.dataset.filters",
    "Loader": "shardio.loading.loader",
    "Mix": "shardio.dataset.mix",
    "RemoteOptions": "shardio.storage.options",
    "Schedule": "shardio.dataset.schedule",
    "Source": "shardio.dataset.mix",
    "Subsampling": "shardio.dataset.audio_tokens",
    "Tokens": "shardio.dataset.config",
    "Writer": "shardio.corpus.writer",
    "annotate": "shardio.corpus.operations.annotate",
    "collators": "shardio.collators",
    "count_tokens": "shardio.dataset.token_counts",
    "delete": "shardio.corpus.operations.delete",
    "export": "shardio.exporters.export",
    "find_batch_sizes": "shardio.tuning.batch_size_search",
    "from_nemo_config": "shardio.config",
    "load_config": "shardio.config",
    "map_batches": "shardio.mapping.map_batches",
    "pack": "shardio.packing.pack",
    "split": "shardio.packing.split",
    "transforms": "shardio.transforms",
    "use_expandable_segments": "shardio.loading.device",
    "verify": "shardio.corpus.operations.verify",
}

if not TYPE_CHECKING:  # A type checker that saw a module `__getattr__` would accept any misspelled name.
    __getattr__ = create_module_getattr(__name__, _LAZY_IMPORTS)


def __dir__() -> list[str]:
    return __all__
