"""Type aliases shared by the decoders, the encoders and their callers."""

import numpy as np
from numpy.typing import NDArray

BytesLike = bytes | memoryview
Waveform = NDArray[np.float32]
"""Audio of shape `[frames, channels]`, with full scale at 1."""
Int64Array = NDArray[np.int64]
