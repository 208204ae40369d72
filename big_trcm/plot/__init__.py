"""Pictures of results. Every result's ``plot`` method calls `draw`."""

try:
    import matplotlib  # noqa: F401
    import networkx  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"Pictures need the package {error.name}. Run `pip install 'big_trcm[plot]'`."
    ) from error

from big_trcm.plot.figure import draw

__all__ = ["draw"]
