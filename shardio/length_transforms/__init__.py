"""`Speed`, `Truncate`, `Windows` and `Concatenate`, and how they change lengths, labels and supervisions."""
