"""Sparse ratings, in which an absent entry is missing: reading, holding and splitting them."""
