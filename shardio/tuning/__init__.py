"""Tools for choosing settings: the plan preview, bin estimation, the bottleneck report and the batch-size search."""
