"""Convert sources to a corpus, in parallel and resumably.

`pack.run_pack` lists the stages in order:

1. `scan` writes the records of the `sources` to a `spill` file, stats their files and estimates their sizes.
2. `sharding` assigns the records to shards.
3. `executors` run one `shard_task` per shard, which reads its `input_blobs`, `encode`s them and writes a checkpoint.
4. `report` lists the bad rows, and the write transaction commits.

`split` runs them once per part, or has `index_parts` write only rows.
`auto_index` runs the same stages when a `Dataset` is opened on sources that are not corpora.
"""
