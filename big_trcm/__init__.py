"""Gap filling and covariance models for large arrays with correlated rows and columns."""

from big_trcm.linalg.conjugate_gradients import ConvergenceWarning

__all__ = ["ConvergenceWarning"]
