"""The costs of the fit to ratings, from the counts of their lines."""

import numpy as np

from big_trcm.data.ratings.store import Ratings
from big_trcm.engine.costs import Costs
from big_trcm.models.ratings.kernels import moments_width, sums_width
from big_trcm.models.ratings.sketching import N_COUNT_FEATURES, N_PASSES
from big_trcm.models.ratings.tiles import (
    BYTES_PER_RATING,
    CUTTING_BYTES,
    LARGEST_HISTORY_IN_MEMORY,
    LARGEST_PROBE,
    Plan,
    history_bytes,
)

# A line's counts, precisions and spreads; the copies of its means while they are joined.
_LINE_BYTES, _MEANS_ALIVE = 100, 3
_TILE_BYTES = 8000


def ratings_costs(
    costs: Costs,
    ratings: Ratings,
    plan: Plan,
    rank: int,
    n_footprints: int,
    peak_bytes: int,
    max_iter: int,
) -> None:
    (n_long, n_short), n_tiles = map(len, plan.counts), len(plan.tile_edges) - 1
    n_bands, n_features = len(plan.band_edges) - 1, N_COUNT_FEATURES + n_footprints
    moments, sums = (4 * n_short * width(rank + 2) for width in (moments_width, sums_width))
    cutting = CUTTING_BYTES * int(np.max(ratings.partition_sizes))
    # The threads that decoded the ratings keep much of what they freed, and the sweeps use others.
    leftover = costs.either(0, cutting / 2) if costs.plan.on_cluster else 0
    costs.run(
        f"fitting these ratings at rank={rank}",
        peak_bytes,
        n_bands,
        passes=N_PASSES + costs.either(1, max_iter),
        summand_bytes=sums,
        used_bytes=peak_bytes + leftover,
    )
    costs.hold(_LINE_BYTES * (n_long + n_short) + _TILE_BYTES * n_tiles, "the counts")

    # Each tile points to every short line, once for the training ratings and once for the probe.
    costs.shelf(BYTES_PER_RATING * ratings.n_ratings)
    pointers = 8 * (n_tiles * (n_short + 2) + n_long)
    history = history_bytes(ratings)
    costs.shelf(pointers, in_scratch=costs.scratch_bytes > 0)
    if history <= LARGEST_HISTORY_IN_MEMORY:
        costs.hold(2 * history, "who rated what")
    else:
        costs.shelf(history, in_scratch=True)
    costs.run("sorting ratings", cutting, len(ratings.partitions), passes=2)
    costs.shelf(4 * n_long * n_features)
    costs.shelf(moments)

    means = 4 * (rank + 1) * (n_long + n_short)
    probe = 4 * (rank + 1) * 6 * min(LARGEST_PROBE, ratings.n_ratings // 10)
    sketches = 8 * 6 * n_short * (rank + n_features)
    hints = 0 if ratings.by_rows else 2 * means
    nbytes = _MEANS_ALIVE * means + hints + probe + sketches + 2 * moments + 2 * sums
    costs.borrow(nbytes, "the factors")
    costs.output_bytes += 2 * means + 16 * (n_long + n_short) + history
