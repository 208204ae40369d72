"""Penalized maximum likelihood with one whole covariance for each axis, for any number of axes."""
