"""Run seeded fuzz cases. Set `SHARDIO_FUZZ_ROUNDS=2000` for a longer run."""

import os
import random
import traceback
from pathlib import Path

import shardio

FUZZ_ROUNDS = int(os.environ.get("SHARDIO_FUZZ_ROUNDS", 6))


def assert_only_shardio_errors(generate_case, run_case, rounds=FUZZ_ROUNDS):
    """Assert that `run_case(generate_case(rng))` raises only `ShardioError`, for `rounds` seeds.

    The failure message has one case for each combination of exception type and source line.
    """
    failures = {}
    for seed in range(rounds):
        case = generate_case(random.Random(seed))
        try:
            run_case(case)
        except shardio.ShardioError:
            pass
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "shardio/" in frame.filename]
            locations = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
            signature = (type(error), *locations[-1:])
            failures.setdefault(signature, f"seed {seed}: {error!r:.150} at {locations[-4:]}: {case!r:.500}")
    assert not failures, "\n".join(failures.values())
