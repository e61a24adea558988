"""`Dataset` and `Loader`: from batch plans to tensors. Start reading at `pipeline.py`."""
