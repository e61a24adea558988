"""Decode, validate, convert and encode audio files and `.npy` arrays that are in memory.

A *frame* is one value per channel. Invalid input raises `BadSampleError`; the caller adds the sample's location.
"""
