"""`map_batches`: run a function over a dataset, and store its results in the corpus.

Each rank loads its pending samples (`batches.py`), splits the function's output by sample (`results.py`), and writes
it to staging files (`staging.py`). After all ranks have finished (`ranks.py`), one publishes them (`corpus_job.py`).
"""
