"""One suite for every operator, against its dense form."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from big_trcm.linalg.operators import Covariance
from tests.samples import KINDS, operator_and_matrix


@pytest.fixture(params=[(kind, size) for kind in KINDS for size in (3, 17)], ids=str)
def pair(request):
    return operator_and_matrix(*request.param)


def test_dense_form_and_summaries(pair):
    operator, matrix = pair
    assert isinstance(operator, Covariance)
    assert operator.size == len(matrix)
    assert_allclose(operator.to_dense(), matrix, atol=1e-11)
    assert_allclose(operator.precision_diagonal(), np.diag(np.linalg.inv(matrix)))
    assert_allclose(operator.log_determinant(), np.linalg.slogdet(matrix)[1], atol=1e-11)


@pytest.mark.parametrize("columns", [(), (1,), (4,)])
@pytest.mark.parametrize(("dtype", "order"), [("f8", "C"), ("f8", "F"), ("f4", "C")])
def test_products_keep_shape_and_precision_and_leave_the_input(pair, columns, dtype, order):
    operator, matrix = pair
    rhs = np.random.default_rng(0).normal(size=(len(matrix), *columns)).astype(dtype, order=order)
    rhs.flags.writeable = False
    for product, expected in [
        (operator.matmul(rhs), matrix @ rhs),
        (operator.solve(rhs), np.linalg.solve(matrix, rhs)),
    ]:
        assert product.dtype == dtype
        assert_allclose(product, expected, atol=3e3 * np.finfo(dtype).eps * abs(expected).max())


def test_whitening_gives_the_identity(pair):
    operator, matrix = pair
    root = operator.whiten(np.eye(len(matrix)))
    assert_allclose(root @ matrix @ root.T, np.eye(len(matrix)), atol=1e-10)


def test_scaling(pair):
    operator, matrix = pair
    scales = np.linspace(0.5, 3, len(matrix))
    if hasattr(operator, "ungrouped"):
        with pytest.raises(ValueError, match="in no group"):
            operator.scaled(scales + 0.01)
        scales[operator.ungrouped()] = 1
    assert_allclose(
        operator.scaled(scales).to_dense(), matrix * np.outer(scales, scales), atol=1e-10
    )


def test_can_be_sent_to_a_worker_after_use(pair):
    operator, _ = pair
    operator.log_determinant()
    assert pickle.dumps(operator)
