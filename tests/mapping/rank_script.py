"""One rank of a `torchrun` job without a process group: `rank_script.py CORPUS LOG_DIRECTORY`.

One job succeeds, and one raises on rank 0. In the last, rank 1 is killed after rank 0 has staged all of its results.
"""

import os
import signal
import sys
import time
from pathlib import Path

import shardio
from shardio.mapping import job

corpus, log_directory = sys.argv[1:]
rank = int(os.environ["RANK"])
job._MAX_BUFFER_SAMPLES = 1
dataset = shardio.Dataset(corpus, batch_size=10)


def raise_on_one_rank(batch):
    return {"unused": [1 / rank] * len(batch["key"])}


def compute_until_killed(batch):
    calls.append(batch["key"])
    if rank == 1 and len(calls) == 3:
        while len(list(Path(corpus).glob("staging/second=*"))) < 6 + 2:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    return {"codes": batch["audio"], "codes_lens": batch["audio_lens"]}


report = shardio.map_batches(dataset, lambda batch: {"rank": [rank] * len(batch["key"])}, name="first")
log = [report.computed, shardio.Corpus(corpus).to_arrow(["rank"])["rank"].null_count]
try:
    shardio.map_batches(dataset, raise_on_one_rank)
except shardio.ShardioError as error:
    log.append(str(error).partition(":")[0])
Path(log_directory, f"{rank}.log").write_text(repr(log))
calls = []
shardio.map_batches(dataset, compute_until_killed, name="second")
