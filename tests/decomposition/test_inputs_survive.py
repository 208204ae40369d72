import numpy as np
import pytest
import zarr

import big_trcm as bt


@pytest.mark.parametrize(
    ("function", "sizes"),
    [(bt.svd, [2]), (bt.tucker, [2]), (bt.cur, [2, 2]), (bt.fraa, [2]), (bt.ifraa, [2, 2])],
)
def test_saving_never_replaces_the_input(function, sizes, tmp_path):
    x, path = np.random.default_rng(0).normal(size=(20, 6)), tmp_path / "x.zarr"
    zarr.save_array(path, x)
    result = function(path, *sizes)
    with pytest.raises(ValueError, match="input"):
        result.save(path, overwrite=True)
    np.testing.assert_array_equal(zarr.open_array(path)[:], x)
