"""`map_batches`: run a function over the batches of a dataset, and store its results beside each sample."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import torch

from shardio.errors import BadSampleError, MapError, SettingsError
from shardio.loading.dataset import Dataset
from shardio.loading.loader import Loader
from shardio.mapping.batches import get_batch_keys, iterate_batches, select_rank_rows, validate_sample_mapping
from shardio.mapping.job import Job
from shardio.mapping.ranks import RankGroup
from shardio.mapping.results import OutputSplitter, SampleResult, encode_result, format_keys
from shardio.packing.progress import ProgressCallback, show_progress
from shardio.validation import raise_invalid_value, validate_value

_NAME_PATTERN = re.compile(r"\w[\w.-]{0,63}", re.ASCII)

_logger = logging.getLogger("shardio")


@dataclass(kw_only=True, slots=True)
class MapReport:
    """The result of `map_batches` in one process.

    Attributes:
        name: The name of the job.
        selected: The number of samples that pass the dataset's filters, on all ranks together.
        computed: The number of samples that this process passed to the function.
        skipped: The number of corrupt samples that this process skipped, within `max_bad_samples`.
        is_published: Whether the corpus now has the results. It is false only if the ranks have neither a process
            group nor `torchrun`, and another one has not finished.
    """

    name: str
    selected: int = 0
    computed: int = 0
    skipped: int = 0
    is_published: bool = True

    def to_json(self) -> dict[str, Any]:
        """Return the object that `shardio map --json` prints."""
        counts = {"selected": self.selected, "computed": self.computed, "skipped": self.skipped}
        return {"name": self.name, **counts, "published": self.is_published}


def map_batches(
    dataset: Dataset | Loader,
    function: Callable[[Any], Any],
    *,
    name: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> MapReport:
    """Call `function` on each batch, and store the fields and arrays that it returns beside each sample.

    Results are staged in the corpus directory while the job runs, and are published atomically when all samples have
    one. A later call with the same `name` computes only the samples that have none, on any world size. Under `torchrun`
    or with a process group, all ranks must call this, and it returns on each after the results are published.

    Args:
        dataset: The samples and their batching. Pass a `Loader` to choose the device or the parallelism. Each sample
            that passes the filters is computed once, whatever the weights of a mix.
        function: Called with a batch, without gradients. It returns a dict whose values have one row per sample: lists,
            arrays, tensors or `Audio`. A value `NAME` of shape `[batch, time, ...]` is unpadded by `NAME_lens`. It may
            instead return a list with a dict per sample. None, in place of a value or a dict, stores nothing.
        name: Identifies the computation, such as `"codec-v1"`. Change it to recompute. The default is the function's
            name.
        overwrite: Replace fields and arrays that this job did not write, instead of raising an error.
        progress: Show the progress of rank 0 on stderr.

    Returns:
        The counts of selected, computed and skipped samples.

    Raises:
        SettingsError: An argument is invalid, or the dataset's samples are not the stored ones, as with `Windows`.
        MapError: `function` raised or returned an invalid result, or another rank failed. Finished results are kept.

    Example:
        dataset = shardio.Dataset("corpus", batch_duration=360)
        shardio.map_batches(dataset, lambda batch: {"peak": batch["audio"].abs().amax(1)}, name="peak-v1")
    """
    if not isinstance(dataset, Dataset | Loader):
        raise_invalid_value("dataset", dataset, "a Dataset or a Loader")
    if not callable(function):
        raise_invalid_value("function", function, "a function of a batch")
    loader = dataset if isinstance(dataset, Loader) else Loader(dataset)
    report = MapReport(name=_resolve_job_name(name, function))
    validate_sample_mapping(loader.dataset.index)
    job = Job(report.name, loader.dataset.index, validate_value("overwrite", overwrite, bool))
    report.selected = int(job.is_selected.sum())
    distributed = loader.dataset.distributed
    ranks = RankGroup(distributed)
    is_secondary = ranks.is_connected and distributed.rank > 0

    with show_progress("samples") if progress and not is_secondary else nullcontext(lambda *_: None) as on_progress:
        with ranks.run_phase("compute"):
            job.read_state()
            if not (is_secondary or job.compute_unpublished_mask().any()):
                _logger.warning("All samples have results of the job %r. To recompute, use a new name", report.name)
            _compute_results(job, loader, function, report, on_progress)
        with ranks.run_phase("publish"):
            report.is_published = is_secondary or job.publish_if_complete(on_progress)
            if not report.is_published and (ranks.is_connected or distributed.world_size == 1):
                raise MapError(
                    f"job {report.name!r}: some samples have no result, because the ranks have different datasets or "
                    "staging files were deleted. Run the job again to compute them"
                )
    return report


def _resolve_job_name(name: str | None, function: Callable[..., Any]) -> str:
    if name is None:
        name = getattr(function, "__name__", "")
        if not _NAME_PATTERN.fullmatch(name):
            raise SettingsError(
                "name is required, because the function has none. It identifies the results when the job is resumed",
                parameter="name",
            )
    if not (isinstance(name, str) and _NAME_PATTERN.fullmatch(name)):
        raise_invalid_value("name", name, "up to 64 of A-Z, a-z, 0-9, '_', '.' and '-', such as 'codec-v1'")
    return name


def _compute_results(
    job: Job, loader: Loader, function: Callable[[Any], Any], report: MapReport, on_progress: ProgressCallback
) -> None:
    """Compute and stage the pending samples of this rank."""
    is_own_row = select_rank_rows(loader.dataset.index, job.compute_unpublished_mask(), loader.dataset.distributed)
    is_pending = is_own_row & job.compute_pending_mask()
    report_samples = partial(on_progress, "Computing", int(is_pending.sum()))
    splitter = OutputSplitter()
    with job.open_staging(), closing(iterate_batches(loader, is_pending)) as batches:
        for batch, keys, row_ids, skipped_row_ids in batches:
            results = _map_batch(function, batch, keys, splitter, report.name) if keys else []
            job.add_results(row_ids, results, skipped_row_ids)
            report.computed += len(row_ids)
            report.skipped += len(skipped_row_ids)
            report_samples(len(row_ids) + len(skipped_row_ids))


def _map_batch(
    function: Callable[[Any], Any], batch: Any, keys: list[str], splitter: OutputSplitter, job_name: str
) -> list[SampleResult]:
    """Return the result of each of `keys`, in that order."""

    def create_error(cause: str, error_keys: list[str]) -> MapError:
        return MapError(
            f"job {job_name!r}: {cause}. Samples: {format_keys(error_keys)}. Finished results are kept",
            keys=error_keys,
        )

    inputs = _copy_inputs(batch)
    try:
        with torch.no_grad():
            output = function(batch)
    except Exception as error:
        raise create_error(f"the function raised {type(error).__name__}: {error}", keys) from error
    try:
        rows = splitter.split_output(_remove_inputs(output, inputs), len(keys))
        rows = _order_rows(rows, get_batch_keys(batch), keys)
    except BadSampleError as error:
        raise create_error(f"the function's result is invalid: {error}", keys) from None
    results = []
    for key, row in zip(keys, rows, strict=True):
        try:
            results.append(encode_result(key, row))
        except BadSampleError as error:
            raise create_error(f"the function's result is invalid: {error}", [key]) from None
    return results


def _copy_inputs(batch: Any) -> dict[str, Any]:
    """Return a copy of `batch` that is unaffected by assignments to it or to its lists."""
    if not isinstance(batch, dict):
        return {}
    return {name: list(value) if isinstance(value, list) else value for name, value in batch.items()}


def _remove_inputs(output: Any, inputs: dict[str, Any]) -> Any:
    """If `output` is the batch with additions, as is usual with `datasets.map`, return only what has changed."""
    if not (isinstance(output, Mapping) and "is_repeat" in output):
        return output

    def has_changed(name: str) -> bool:
        if isinstance(inputs.get(name), list) and isinstance(output[name], list):
            return list(map(id, output[name])) != list(map(id, inputs[name]))
        return output[name] is not inputs.get(name)

    names = set(filter(has_changed, output))
    names |= {"key", *(f"{name}_lens" for name in names)}
    return {name: value for name, value in output.items() if name in names}


def _order_rows(rows: list[dict[str, Any]], batch_keys: list[str] | None, keys: list[str]) -> list[dict[str, Any]]:
    """Return `rows` in the order of `keys`. A hook or the function may have sorted them, for example by length."""
    default_keys: Iterable[str | None] = batch_keys or repeat(None)
    row_keys = [row.pop("key", key) for row, key in zip(rows, default_keys, strict=False)]
    if row_keys == keys:
        return rows
    if None in row_keys:
        raise BadSampleError("its rows cannot be matched to samples. Make collate_fn or the function return 'key'")
    rows_by_key = dict(zip(map(str, row_keys), rows, strict=False))
    if len(rows_by_key) != len(keys) or rows_by_key.keys() != set(keys):
        raise BadSampleError(f"its rows have the keys {format_keys(list(map(str, row_keys)))}. Do not change 'key'")
    return [rows_by_key[key] for key in keys]
