"""ESPnet's sample format: a key, and a dict of NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardio.collators.samples import Sample, get_required_field, has_time_last
from shardio.errors import BadSampleError
from shardio.validation import Convert, validate_fields

EspnetSample = tuple[str, dict[str, NDArray[Any]]]


def _to_dtype_name(value: Any) -> Any:
    return value.name if isinstance(value, np.dtype) else value


@dataclass(frozen=True, kw_only=True, slots=True)
class EspnetSamples:
    """Convert samples to ESPnet's `(key, {name: array})` pairs. Multi-channel audio becomes `[T, C]`.

    Attributes:
        fields: A mapping from ESPnet's names to the sample fields that they get.
        preprocess: A function of a key and its data, which returns new data with only numeric values.
        float_dtype: The dtype that floating-point values are cast to, after `preprocess`.
        int_dtype: The dtype that integers and booleans are cast to, after `preprocess`.
        collate_fn: A function of the list of pairs, such as an ESPnet task's `CommonCollateFn`.

    Example:
        collate = EspnetSamples(fields={"speech": "audio", "text": "tokens"})
    """

    fields: Mapping[str, str] = field(default_factory=lambda: {"speech": "audio", "text": "text"})
    preprocess: Callable[[str, dict[str, Any]], Mapping[str, Any]] | None = None
    float_dtype: Annotated[Literal["float16", "float32", "float64"], Convert(_to_dtype_name)] = "float32"
    int_dtype: Annotated[Literal["int16", "int32", "int64", "long"], Convert(_to_dtype_name)] = "int64"
    collate_fn: Callable[[list[EspnetSample]], Any] | None = None

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def host_fields(self) -> list[str]:
        """The fields whose values it reads. A loader passes them on the host."""
        return list(self.fields.values())

    def __call__(self, samples: Sequence[Sample]) -> Any:
        """Convert `samples`.

        Args:
            samples: The unpadded samples of one batch.

        Returns:
            The list of pairs, or the result of `collate_fn` for it.

        Raises:
            BadSampleError: If a sample lacks one of `fields`, or if a value is not numeric after `preprocess`.
        """
        espnet_samples = [self._convert_sample(sample) for sample in samples]
        return self.collate_fn(espnet_samples) if self.collate_fn else espnet_samples

    def _convert_sample(self, sample: Sample) -> EspnetSample:
        key = sample["key"]
        data = {espnet_name: _convert_field(sample, field_name) for espnet_name, field_name in self.fields.items()}
        preprocessed = self.preprocess(key, data) if self.preprocess else data
        return key, {name: self._cast_value(key, name, value) for name, value in preprocessed.items()}

    def _cast_value(self, key: str, name: str, value: Any) -> NDArray[Any]:
        array: NDArray[Any] = np.atleast_1d(value)
        if array.dtype.kind not in "fiub":
            raise BadSampleError(
                f"sample {key!r}: ESPnet requires numeric values, but {name!r} is {value!r:.60}. "
                "Convert it in preprocess=, or remove it from fields="
            )
        dtype = self.float_dtype if array.dtype.kind == "f" else self.int_dtype
        return array.astype(dtype, copy=False)


def _convert_field(sample: Sample, field_name: str) -> Any:
    """Return a tensor field as a NumPy array with time as its first axis, and any other field unchanged."""
    value = get_required_field(sample, field_name)
    if not isinstance(value, Tensor):
        return value
    array = value.numpy(force=True)
    return array.T if has_time_last(field_name, sample) else array
