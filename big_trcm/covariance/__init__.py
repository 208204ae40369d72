"""Covariance estimators: thresholding, neighbors and the L2 penalty."""
