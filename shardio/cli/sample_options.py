"""The options with which `ls` and `extract` select samples."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from shardio.corpus.concat_index import ConcatIndex
    from shardio.corpus.metadata import SampleMetadata

Keys = Annotated[list[str] | None, Option("--key", "-k", metavar="KEY", help="Select this sample. Repeatable.")]
KeyFile = Annotated[str | None, Option(metavar="FILE", help="Select the samples whose keys are the lines of FILE.")]
Where = Annotated[
    str | None,
    Option(metavar="EXPRESSION", help="""Select by a condition, such as 'lang == "en" and duration < 20'."""),
]
Limit = Annotated[int | None, Option("--limit", "-n", min=0, metavar="N", help="Stop after N samples.")]


def select_samples(
    index: ConcatIndex,
    keys: list[str] | None,
    key_file: str | None,
    where: str | None,
    limit: int | None,
    columns: list[str] | None = None,
) -> Iterator[SampleMetadata]:
    from shardio.corpus.expressions import Expression
    from shardio.corpus.metadata import iterate_metadata, resolve_columns

    if key_file is not None:
        from shardio.dataset.filters import read_keys

        keys = [*(keys or ()), *read_keys(key_file, index.resolver)]
    condition = None
    if where is not None:
        condition = Expression(where)
        resolve_columns(index, condition.names)
    where_batch = condition.evaluate_batch if condition else None
    is_slow = condition is not None and condition.has_pattern
    return islice(iterate_metadata(index, keys, condition, columns, where_batch, is_slow), limit)
