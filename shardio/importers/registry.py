"""The registry of importers, keyed by the values of `--format`."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

from shardio.importers import archives
from shardio.importers.formats import (
    arrow,
    audiofolder,
    commonvoice,
    conversations,
    directory,
    fairseq,
    kaldi,
    librispeech,
    ljspeech,
    nemo,
    nemo_tarred,
    parquet,
    public_corpora,
    segment_lists,
    speechbrain,
    table,
    text,
    wenet,
)
from shardio.importers.formats.lhotse import manifests as lhotse_manifests
from shardio.importers.formats.lhotse import shar as lhotse_shar
from shardio.importers.input_path import InputPath
from shardio.importers.options import FormatName
from shardio.importers.record import Records

_HIGH_PRIORITY = 0
_NORMAL_PRIORITY = 1
_LOW_PRIORITY = 2
PRIORITIES = (_HIGH_PRIORITY, _NORMAL_PRIORITY, _LOW_PRIORITY)
"""The values of `Importer.priority`, in detection order."""

ReadFunction = Callable[[Sequence[InputPath]], Records]


class Importer(NamedTuple):
    """The functions that detect and read one format.

    Attributes:
        detect: Returns whether a file has this format.
        read: Yields a `Record` for each sample and a `Problem` for each invalid row. It is called once with all
            consecutive inputs of this format. It is None for archives, which can contain any format.
        get_corpus_id: Identifies the corpus that a file belongs to. The files that are discovered in a directory are
            read together if they have one id; otherwise the user must select among them.
        priority: 0, 1 or 2. An importer is tried only if none with a lower value has detected the file.
        is_redundant: Returns whether a discovered file only repeats the samples of other files, and is to be ignored.
        get_split: Returns the split of a discovered file whose path does not name it, or None.

    Example:
        IMPORTERS["audacity"] = Importer(lambda source: source.name.endswith(".labels"), each(read_labels))
    """

    detect: Callable[[InputPath], bool]
    read: ReadFunction | None
    get_corpus_id: Callable[[InputPath], str] = lambda input_path: input_path.url
    priority: int = _NORMAL_PRIORITY
    is_redundant: Callable[[InputPath], bool] = lambda input_path: False
    get_split: Callable[[InputPath], str | None] = lambda input_path: None


def each(read: Callable[[InputPath], Records]) -> ReadFunction:
    """Adapt a function that reads one file to the signature of `Importer.read`.

    Args:
        read: Returns the records of one input.

    Returns:
        A function that calls `read` for each of its inputs in order, and chains the results.

    Example:
        importer = Importer(is_label_file, each(read_labels))
    """

    def read_all(input_paths: Sequence[InputPath]) -> Records:
        return chain.from_iterable(map(read, input_paths))

    read_all.__module__ = read.__module__  # The cache of automatic indexes depends on that module's code.
    return read_all


def _match_nothing(input_path: InputPath) -> bool:
    """The `detect` function of a format that only `--format` selects."""
    return False


def _get_common_corpus_id(input_path: InputPath) -> str:
    """The `get_corpus_id` function of a format whose files are always read together."""
    return ""


def _create_conversation_importer(format_name: str) -> Importer:
    def matches_format(input_path: InputPath) -> bool:
        return conversations.matches_format(input_path, format_name)

    return Importer(matches_format, conversations.read_records, nemo.get_corpus_id, priority=_LOW_PRIORITY)


IMPORTERS: dict[str, Importer] = {
    FormatName.NEMO: Importer(nemo.matches_format, each(nemo.read_records), nemo.get_corpus_id, priority=_LOW_PRIORITY),
    FormatName.NEMO_TARRED: Importer(nemo_tarred.matches_format, nemo_tarred.read_records, _get_common_corpus_id),
    FormatName.MESSAGES: _create_conversation_importer(FormatName.MESSAGES),
    FormatName.SHARE_GPT: _create_conversation_importer(FormatName.SHARE_GPT),
    FormatName.SHARE_GPT_WEBDATASET: Importer(_match_nothing, None),
    FormatName.MULTIMODAL_CONVERSATION: _create_conversation_importer(FormatName.MULTIMODAL_CONVERSATION),
    FormatName.KALDI: Importer(kaldi.matches_format, kaldi.read_records, kaldi.get_corpus_id, priority=_HIGH_PRIORITY),
    FormatName.LHOTSE: Importer(
        lhotse_manifests.matches_format, lhotse_manifests.read_records, lhotse_manifests.get_corpus_id
    ),
    FormatName.LHOTSE_SHAR: Importer(
        lhotse_shar.matches_format, lhotse_shar.read_records, _get_common_corpus_id, priority=_HIGH_PRIORITY
    ),
    FormatName.SPEECHBRAIN: Importer(speechbrain.matches_format, each(speechbrain.read_records)),
    FormatName.COMMONVOICE: Importer(
        commonvoice.matches_format, each(commonvoice.read_records), is_redundant=commonvoice.is_redundant
    ),
    FormatName.LIBRISPEECH: Importer(
        librispeech.matches_format, each(librispeech.read_records), _get_common_corpus_id, priority=_HIGH_PRIORITY
    ),
    FormatName.LJSPEECH: Importer(ljspeech.matches_format, each(ljspeech.read_records)),
    FormatName.AUDIOFOLDER: Importer(audiofolder.matches_format, each(audiofolder.read_records), _get_common_corpus_id),
    FormatName.PARQUET: Importer(parquet.matches_format, each(parquet.read_records), _get_common_corpus_id),
    FormatName.ARROW: Importer(
        arrow.matches_format, each(arrow.read_records), _get_common_corpus_id, is_redundant=arrow.is_cache_file
    ),
    FormatName.STM: Importer(
        segment_lists.is_stm,
        each(segment_lists.read_stm),
        _get_common_corpus_id,
        priority=_HIGH_PRIORITY,
        is_redundant=segment_lists.is_redundant_stm,
        get_split=segment_lists.get_stm_split,
    ),
    FormatName.GIGASPEECH: Importer(
        segment_lists.is_gigaspeech, each(segment_lists.read_gigaspeech), priority=_HIGH_PRIORITY
    ),
    FormatName.VOXPOPULI: Importer(segment_lists.is_voxpopuli, each(segment_lists.read_voxpopuli)),
    FormatName.PUBLIC_CORPUS: Importer(_match_nothing, each(public_corpora.read_records)),
    FormatName.FAIRSEQ: Importer(fairseq.matches_format, each(fairseq.read_records)),
    FormatName.WENET: Importer(wenet.matches_format, each(wenet.read_records)),
    FormatName.SHARD_LIST: Importer(wenet.is_shard_list, None),
    FormatName.CSV: Importer(table.matches_format, each(table.read_records), priority=_LOW_PRIORITY),
    FormatName.FOLDER: Importer(directory.matches_format, each(directory.read_records), priority=_LOW_PRIORITY),
    FormatName.TAR: Importer(archives.is_archive, None, _get_common_corpus_id, priority=_LOW_PRIORITY),
    FormatName.WEBDATASET: Importer(_match_nothing, None),
    FormatName.TXT: Importer(_match_nothing, each(text.read_records)),
    FormatName.TXT_PAIR: Importer(_match_nothing, text.read_paired_records),
}
"""The importers by format name. Add an entry to support another format."""
