"""Zarr stores, scratch space, and committing an output."""
