"""Open, read and write corpora in the format that `shardio.format` defines.

| module | provides |
|---|---|
| `index`, `concat_index` | the manifest, tables and rows of one corpus or several |
| `reader` | random access to rows, and the byte ranges of their media |
| `duplicates` | the check that the corpora of a list share no samples |
| `metadata` | the stored and derived fields that listings and filters use |
| `segments`, `column_scan` | writing the column files, and scanning them |
| `corpus` | `shardio.Corpus` |
| `writer` | `shardio.Writer` |
| `session` | the commit protocol |
| `transaction` | creating, overwriting and appending, with `pending_shards`, `checkpoint` and `cleanup` |
| `operations` | annotate, verify, rebuild, describe and extract |
"""
