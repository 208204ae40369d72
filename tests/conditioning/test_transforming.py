import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose

from big_trcm.conditioning.transforming import apply_along_axes, apply_along_rows
from big_trcm.engine.layout import Layout, row_blocks, to_numpy
from big_trcm.engine.passes import Engine
from big_trcm.linalg.roots import coloring, whitening
from tests.samples import KINDS, operator_and_matrix

X = np.random.default_rng(0).normal(size=(40, 12))
LAYOUT = Layout(X.shape, (0,), (1,))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "memory"), [("f8", None), ("f8", "30kB"), ("f4", "25kB")])
def test_whitening_and_back(kind, dtype, memory):
    rows, _ = operator_and_matrix(kind, 40)
    with Engine(memory) as engine:
        blocks = row_blocks(engine, X, LAYOUT, np.dtype(dtype))
        white = apply_along_rows(engine, blocks, whitening(rows))
        assert white.rows is blocks.rows
        assert {
            block.dtype for _, block in white.map(engine, np.asarray, label="", cell_bytes=8)
        } == {np.dtype(dtype)}
        tolerance = 1e3 * np.finfo(dtype).eps
        assert_allclose(to_numpy(engine, white, LAYOUT), rows.whiten(X), atol=tolerance)
        back = apply_along_rows(engine, white, coloring(rows))
        assert_allclose(to_numpy(engine, back, LAYOUT), X, atol=tolerance)


@pytest.mark.parametrize("kind", ["low rank", "cholesky", "blocks"])
def test_every_axis_of_a_lazy_array(scheduler, kind):
    factors = list(map(operator_and_matrix, [kind, "dense", "precision"], [40, 3, 4]))
    roots = [factor.whiten(np.eye(factor.size)) for factor, _ in factors]
    with Engine("30kB") as engine:
        blocks = row_blocks(engine, da.from_array(X, (9, 12)), LAYOUT, X.dtype)
        white = apply_along_axes(engine, blocks, [whitening(factor) for factor, _ in factors])
        assert_allclose(to_numpy(engine, white, LAYOUT), roots[0] @ X @ np.kron(*roots[1:]).T)
