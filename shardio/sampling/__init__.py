"""The distributed bucketing batch sampler: sample lengths in, batches of sample ids out.

The sampler uses no I/O, no torch and no arithmetic that differs between machines, so every rank computes the same
batches without communication. An epoch is computed in these stages:

1. `shuffle` orders the epoch by shuffling `blocks` of consecutive samples, and `weighted_shuffle` interleaves the
   sources of a mix by their `quotas`. After a change of the dataset, `resumption` first finishes the interrupted
   `passes`.
2. `sampler` divides that order into shuffle buffers, and tracks the resumable state.
3. `concat` optionally concatenates a buffer's short samples into longer rows.
4. `bucketing` gives each rank a partition of the buffer and sorts it by length.
5. `partition` splits the sorted rows into the same number of batches on every rank, within the `constraints`.

For packed batches, `sequence_packing` and `pack_filling` replace the last two stages.

`-(-a // b)` is integer division rounded up.
"""
