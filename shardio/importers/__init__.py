"""Importers convert the manifests and shards of other tools to `Record`s, without opening any audio.

`read.read_sources` is the entry point. It wraps each source in an `InputPath`, detects its format (`discovery`), calls
that format's importer (`registry`, `formats/`) and normalizes the field names (`fields`). `parsers/` holds the file
syntaxes that several formats use. During packing, `derived_blobs` computes the bytes that no file stores verbatim.
"""
