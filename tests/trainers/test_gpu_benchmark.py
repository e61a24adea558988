"""A smoke test of the GPU benchmarks, with a minimal model on the CPU."""

import re
import subprocess
import sys

from tests.support.corpora import REPOSITORY_ROOT


def test_gpu_benchmark_prints_its_baseline_row(corpus):
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.gpu_batching", corpus], cwd=REPOSITORY_ROOT, text=True
    )
    assert re.search(r"\| short samples \| \d+ ms \| -?[\d.]+% \|", output)
    assert re.search(r"\| 2 samples, unshuffled \| [\d,]+ \| 1.00 \|", output)
