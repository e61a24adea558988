"""`shardio bins`"""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shardio.cli.config_options import add_config_options
from shardio.cli.options import AsJson
from shardio.cli.terminal import print_stderr, print_stdout
from shardio.errors import SettingsError

if TYPE_CHECKING:
    from shardio.config import Config

_UNBOUNDED_2D_BINS = [[10**6, 10**8]]


@add_config_options(sampling_only=True)
def run_bins(
    config: Config,
    num_buckets: Annotated[
        int, Option("--num-buckets", "-n", metavar="N", min=1, max=200, help="The number of bins by length.")
    ] = 30,
    token_buckets: Annotated[
        int | None, Option(metavar="N", min=1, max=10, help="Split each bin into N by token count, for 2D bins.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate bins with equal total lengths, and print them as a config layer."""
    from shardio.config.documents import format_yaml
    from shardio.tuning.bins import estimate_dataset_bins

    if token_buckets and not config.get("tokens.tokenizer"):
        raise SettingsError("--token-buckets requires --tokenizer, or tokens.tokenizer in the config")
    # Tokens are counted only if a bin has a token bound.
    no_bins = {"bins": _UNBOUNDED_2D_BINS if token_buckets else [], "batch_sizes": [], "pad_to_bin": False}
    if token_buckets and config.get("buckets.in_tokens"):
        raise SettingsError("--token-buckets estimates bins in seconds. Add --set buckets.in_tokens=false")
    index = config.add_layer({"buckets": no_bins}).build_index(batch_size=1, num_buckets=None)
    buckets: dict[str, Any] = {"bins": estimate_dataset_bins(index, num_buckets, token_buckets)}
    if config.get("buckets.batch_sizes"):
        print_stderr("The config's batch_sizes belong to its previous bins, so this layer clears them.")
        buckets["batch_sizes"] = []
    print_stdout(json.dumps({"buckets": buckets}) if as_json else format_yaml({"buckets": buckets}).rstrip())
