import numpy as np
import pandas as pd
import pytest
import xarray as xr

from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import matrix_layout

CUBE = np.zeros((2, 3, 4))


@pytest.mark.parametrize(
    ("x", "dim", "column_axes"),
    [
        (xr.DataArray(CUBE[0], dims=("time", "site")), None, (1,)),
        (xr.DataArray(CUBE, dims=("y", "TIME", "x")), None, (1,)),
        (
            xr.DataArray(CUBE, {"day": pd.date_range("2000", periods=2)}, ("day", "y", "x")),
            None,
            (0,),
        ),
        (xr.DataArray(CUBE, dims=("time", "y", "x")), ["x", "y"], (1, 2)),
        (CUBE, -1, (2,)),
    ],
)
def test_which_axes_form_the_columns(x, dim, column_axes):
    assert matrix_layout(as_labelled(x), dim).column_axes == column_axes


@pytest.mark.parametrize("dim", [None, 3, "depth", [0, 1, 2], []])
def test_an_unclear_choice_lists_the_axes(dim):
    with pytest.raises(ValueError, match="dim_2"):
        matrix_layout(as_labelled(CUBE), dim)
