"""Tests of many rows at once, and their false discovery rates."""
