"""Conditional means of the gaps under a known model."""
