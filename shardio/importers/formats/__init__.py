"""The input formats: one module for each, listed in `shardio.importers.registry`.

A module defines `read_records`, which yields a `Record` for each sample and a `Problem` for each invalid row. If the
format can be detected, it also defines `matches_format`. An error that affects a complete file is raised.

The keys, the fields, the fields' order and the arguments of each `DerivedBlob` reach stored shards or pack
checkpoints, so they must not change between releases.
"""
