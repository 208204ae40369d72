"""The array normal model: a covariance for each axis of an array."""
