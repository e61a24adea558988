"""The stored format, as docs/format.md specifies it.

| module | defines |
|---|---|
| `layout` | the names of a corpus's files |
| `manifest` | `shardio.json` and its counts |
| `tables` | the `.npy` tables: shards, pages, sidecars, frames and sample rates |
| `shard` | the tar file of a shard |
| `shard_index` | the rows file of a shard, and its summary |
| `sidecar` | the tar file of an array or audio field that was added to a shard |
| `rows` | the JSON row of a sample |
| `media` | the entries that describe a row's audio and arrays |
| `schema` | validation of stored JSON documents |

`shardio.corpus` opens, reads and commits corpora in this format.
"""
