import numpy as np
import pytest
import zarr

import big_trcm as bt
from tests.samples import low_rank


@pytest.mark.parametrize("streamed", [False, True])
def test_saving_never_replaces_the_input(streamed, tmp_path):
    x, source = low_rank(20, 12), tmp_path / "in.zarr"
    zarr.create_array(source, data=x)
    result = bt.sparse_covariance(source, 0.5, out=tmp_path / "edges.zarr" if streamed else None)
    with pytest.raises(ValueError, match="input"):
        result.save(source, overwrite=True)
    np.testing.assert_array_equal(zarr.open_array(source, mode="r"), x)
