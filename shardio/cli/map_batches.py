"""`shardio map`"""

import json
import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shardio.cli.config_options import add_config_options, get_default_budget
from shardio.cli.options import AsJson
from shardio.cli.terminal import format_count, print_stdout
from shardio.errors import SettingsError

if TYPE_CHECKING:
    import torch

    from shardio.config import Config


@add_config_options(sampling_only=False)
def run_map(
    config: Config,
    *,
    function: Annotated[
        str,
        Argument(
            metavar="MODULE:FUNCTION",
            help="A function of a batch, from an installed module or one in the working directory.",
        ),
    ],
    name: Annotated[
        str | None, Option(metavar="TEXT", help="The job's name. Change it to recompute.  [default: FUNCTION]")
    ] = None,
    where: Annotated[str | None, Option(metavar="CONDITION", help="Compute only the samples that pass.")] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="The device of the batches. `cuda` is the GPU of the local rank.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace fields that this job did not write.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a function over batches, and store the fields and arrays that it returns.

    Run it again to resume, or to compute appended samples. For several GPUs, start it with `torchrun -m shardio map`.
    """
    from shardio.errors import MapError
    from shardio.mapping.map_batches import map_batches

    settings: dict[str, Any] = get_default_budget(config)
    if where is not None:
        config = config.add_layer({"filters": [*(config.get("filters") or []), where]})
    if (device := device or config.get("loader.device")) is not None:
        settings["device"] = _select_device(device)  # Before the import, which may load a model onto `cuda`.
    loader = config.loader(**settings)
    try:
        report = map_batches(loader, _import_function(function), name=name, overwrite=overwrite)
    except MapError as error:
        if error.__cause__:
            traceback.print_exception(error.__cause__)
        raise
    if as_json:
        print_stdout(json.dumps(report.to_json()))
        return
    summary = (
        f"{loader.dataset.index.corpus}: computed {report.computed:,} of {format_count(report.selected, 'sample')}"
    )
    rank, world_size = loader.dataset.distributed
    if world_size > 1:
        summary += f" on rank {rank}"
    if report.skipped:
        summary += f", and skipped {format_count(report.skipped, 'corrupt sample')}"
    print_stdout(summary if report.is_published else f"{summary}. The last rank to finish publishes the results")


def _select_device(name: str | int) -> torch.device:
    import torch

    try:
        device = torch.device(name)
    except RuntimeError:
        raise SettingsError(f"--device must be a device, such as cpu or cuda:0, got {name!r}") from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise SettingsError(f"the device is {name!r}, but this machine has no CUDA device")
    if name == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _import_function(reference: str) -> Callable[[Any], Any]:
    module_name, _, attribute_path = reference.partition(":")
    if not all(part.isidentifier() for part in [*module_name.split("."), *attribute_path.split(".")]):
        raise SettingsError(f"the last argument must be MODULE:FUNCTION, such as scores:compute_snr, got {reference!r}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        raise SettingsError(f"cannot import {reference}: {error}. Install it, or run this in its directory") from None
    try:
        function: Callable[[Any], Any] = attrgetter(attribute_path)(module)
    except AttributeError as error:
        raise SettingsError(f"cannot import {reference}: {error}") from None
    return function
