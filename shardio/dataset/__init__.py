"""Resolve a dataset's settings against the index of its corpus. This package reads no audio and does not import torch.

The results are a `SampleIndex`, which the sampler uses, and a `BatchSpec`, which decoding uses. A `BatchPlan` passes
one batch from the first to the second.
"""
