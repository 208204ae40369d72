"""The model for sparse ratings."""
