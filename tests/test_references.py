"""The generated references match the source, and the top-level API changes only on purpose."""

import subprocess
import sys

import pytest

import shardio
from tools.generate_references import DOCS_DIRECTORY, RENDERERS


@pytest.mark.parametrize("file_name", RENDERERS)
def test_reference_is_up_to_date(file_name):
    assert (DOCS_DIRECTORY / file_name).read_text() == RENDERERS[file_name](), "run `make docs`"


def test_top_level_names():
    expected = """
        Audio BadSampleError Buckets Chat Corpus CorpusError CorruptIndexError CorruptShardError Dataset Fields
        ImportOptions Keys Loader MapError MissingPackageError Mix RemoteOptions ResumeError Schedule SettingsError
        ShardioError Source StorageError Subsampling Tokens Writer annotate collators count_tokens delete export
        find_batch_sizes from_nemo_config load_config map_batches pack split transforms use_expandable_segments verify
    """
    assert shardio.__all__ == expected.split()


def test_subpackages_are_attributes_after_a_plain_import():
    script = "import shardio; print(shardio.transforms.LogMel.__name__, shardio.collators.PadTokens.__name__)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "LogMel PadTokens\n"
