"""Benchmarks of shardio and of other data loaders, its peers. docs/performance.md has the method and the results."""
