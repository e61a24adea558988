"""Read the audio files and arrays of a batch in parallel, and pass each to its field while it is in the CPU cache."""

from collections.abc import Callable, Container, Mapping
from time import perf_counter

from shardio.audio.types import BytesLike
from shardio.corpus.reader import MediaRef
from shardio.errors import CorruptDataError
from shardio.loading.sample_executor import Workload
from shardio.loading.stages import StageResources
from shardio.loading.stats import StatsAccumulator

type MediaConsumer = Callable[[int, BytesLike], None]
"""Takes the index of a sample and the verified bytes of one of its fields. It may raise `CorruptDataError`."""


def read_media(
    workload: Workload,
    media_refs: list[MediaRef],
    consumers: Mapping[str, MediaConsumer],
    resources: StageResources,
    stats: StatsAccumulator,
    *,
    decode_seconds: float = 0,
    mapped_indices: Container[int] = (),
) -> list[tuple[MediaRef, CorruptDataError]]:
    """Call the consumer of its field with each of `media_refs`, and return the corrupt ones with their errors.

    Args:
        decode_seconds: An estimate of the total time that the consumers spend without the GIL.
        mapped_indices: The indices of the `media_refs` to memory-map instead of reading.
    """
    if not media_refs:
        return []
    fetcher = resources.reader.fetcher
    # Waiting for the network here leaves the decode threads free for earlier batches.
    request_time = perf_counter()
    read_bytes = fetcher.request_ranges(
        {index: media.byte_range for index, media in enumerate(media_refs) if index not in mapped_indices}
    )
    wait_seconds = perf_counter() - request_time
    read_times = []
    errors = []

    def consume_media(index: int) -> None:
        media = media_refs[index]
        start_time = perf_counter()
        try:
            if index in mapped_indices:
                with fetcher.open_mapped(media.byte_range) as mapped_data:
                    read_times.append(perf_counter() - start_time)
                    consumers[media.name](media.row_index, mapped_data)
            else:  # A context manager would add to the cost of every sample.
                data = read_bytes(index)
                read_times.append(perf_counter() - start_time)
                consumers[media.name](media.row_index, data)
        except CorruptDataError as error:
            errors.append((media, error))

    count = len(media_refs)
    total_seconds = resources.executor.run_for_each_index(workload, consume_media, count, decode_seconds / count)
    read_seconds = sum(read_times)
    resources.executor.read_seconds[workload] = (wait_seconds + read_seconds) / count
    stats.add(read_seconds=wait_seconds + read_seconds, decode_seconds=total_seconds - read_seconds)
    return errors
