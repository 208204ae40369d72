"""``checkpoint=``: what a public function does with it."""

import functools
import importlib.metadata
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from big_trcm.data.fingerprint import describe, fingerprint
from big_trcm.data.labelled import Labelled
from big_trcm.data.ratings.store import Ratings
from big_trcm.engine.checkpoint import Checkpoint
from big_trcm.engine.passes import Engine
from big_trcm.engine.stages import Stages
from big_trcm.storage import locations
from big_trcm.storage.checkpoints import Folder
from big_trcm.storage.locations import shown

# The data counts by its content, and the rest change no answer. Any other argument is a setting.
_DATA = {"x", "y", "data", "covariance", "variable"}
_FREE = {"memory", "scratch", "progress", "checkpoint", "out", "overwrite", "storage_options"}


@contextmanager
def resuming(
    engine: Engine, function: str, x: Labelled | Ratings, arguments: Mapping[str, Any]
) -> Iterator[None]:
    """Give the engine's stages the checkpoint that a call asks for, if any.

    ``arguments`` are all those of the call, so that a new parameter counts without being named.
    """
    if arguments["checkpoint"] is None:
        yield
        return
    folder = Folder(_checked_location(arguments["checkpoint"], x.sources, arguments.get("out")))
    settings = {"the function": function, "big_trcm": importlib.metadata.version("big_trcm")}
    settings |= {
        name: describe(value) for name, value in arguments.items() if name not in _DATA | _FREE
    }
    checkpoint = Checkpoint(engine, folder, settings, functools.partial(fingerprint, engine, x))
    with checkpoint:
        engine.stages = checkpoint
        try:
            yield
        finally:
            engine.stages = Stages()


def _checked_location(checkpoint: Any, sources: tuple[str, ...], out: Any) -> str:
    if not isinstance(checkpoint, str | os.PathLike) or not os.fspath(checkpoint):
        raise TypeError(
            f"checkpoint={checkpoint!r} must be the path or URL of a directory, such as "
            "'job.checkpoint'."
        )
    location = locations.resolve(checkpoint)
    if locations.is_web(location):
        raise ValueError(
            f"Cannot write a checkpoint at {shown(location)}. Give a local path, or a URL within "
            "an object store, such as s3://bucket/job.checkpoint."
        )
    others = [("input", each) for each in sources] + ([] if out is None else [("output", out)])
    for role, other in others:
        if locations.overlap(location, locations.resolve(other)):
            raise ValueError(
                f"The checkpoint {shown(location)} overlaps the {role} {shown(str(other))}. "
                "Choose a checkpoint elsewhere."
            )
    return location
