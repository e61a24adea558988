"""Lhotse's formats, read without importing Lhotse.

`manifests` and `shar` are the two importers. Both convert each cut to a sample with `cuts`, which uses `arrays` for
stored features and custom arrays.
"""
