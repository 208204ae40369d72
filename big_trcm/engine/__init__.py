"""Blocks, passes, the memory plan and progress: the only code that builds Dask graphs."""
