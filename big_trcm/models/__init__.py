"""Fitting and choosing transposable regularized covariance models."""
