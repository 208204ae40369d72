"""Gap filling and covariance models for large arrays with correlated rows and columns."""

import lazy_loader

# The stub beside this file lists the public names. Each is imported when it is first used, so that
# neither a script nor a worker pays for the jobs that it does not run.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
