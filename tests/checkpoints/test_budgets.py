import functools

import numpy as np

import big_trcm as bt
from tests.checkpoints.jobs import cut_short, noise


def test_an_svd_resumes_on_a_large_node_after_going_far_on_a_small_one(tmp_path):
    job = functools.partial(bt.svd, x := noise(2000, 600), 3, rtol=1e-10, checkpoint=tmp_path)
    cut_short(job, 3, memory="1GB")
    cut_short(job, 9, memory="4MB")
    np.testing.assert_allclose(job(memory="1GB").s, np.linalg.svd(x, compute_uv=False)[:3])
