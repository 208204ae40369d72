"""Covariance operators and solvers, on numpy arrays alone."""
