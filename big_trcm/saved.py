"""Loading whatever the library has saved."""

from typing import Any

from big_trcm.conditioning.ace import ConditionalMean
from big_trcm.covariance.glasso_result import GraphicalLasso, GraphicalLassoPath
from big_trcm.covariance.sparse import SparseCovariance
from big_trcm.data.ratings.keeping import holds_ratings
from big_trcm.data.ratings.reading import read_ratings
from big_trcm.data.results import load_result
from big_trcm.decomposition.cur import CUR
from big_trcm.decomposition.fraa import Completion
from big_trcm.decomposition.svd_result import SVD
from big_trcm.decomposition.svd_standardizing import Lines
from big_trcm.decomposition.template import Template
from big_trcm.decomposition.tucker import Tucker
from big_trcm.imputation.impute import Imputation
from big_trcm.inference.diagnosis import NullCheck
from big_trcm.inference.identity import IdentityTest
from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Dense, Diagonal, Identity, LowRankPlusDiagonal
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision
from big_trcm.models.array_normal.model import ArrayNormal, ArrayPosterior
from big_trcm.models.marginals import Marginal
from big_trcm.models.ratings.predictor import PREDICTOR_TYPES
from big_trcm.models.trcm import TRCM
from big_trcm.regression.curve import Curve
from big_trcm.regression.ridge import RidgePath
from big_trcm.regression.sparse_path import SparsePath
from big_trcm.storage.locations import Location, StorageOptions, resolve

# The only classes that a saved result can ask for.
SAVED_TYPES = (
    NullCheck,
    ArrayNormal,
    ArrayPosterior,
    BlockDiagonal,
    Completion,
    ConditionalMean,
    Dense,
    Diagonal,
    GraphicalLasso,
    GraphicalLassoPath,
    Identity,
    IdentityTest,
    Imputation,
    TRCM,
    InverseCholesky,
    Lines,
    Marginal,
    LowRankPlusDiagonal,
    Curve,
    RidgePath,
    SparsePath,
    SparseCovariance,
    SparsePrecision,
    SVD,
    CUR,
    Template,
    Tucker,
    *PREDICTOR_TYPES,
)


def load(location: Location, *, storage_options: StorageOptions = None) -> Any:
    """Load what a result's ``save`` wrote. Arrays that were lazy are lazy again.

    Nothing is unpickled or evaluated. An unfinished or damaged store is an error.

    Parameters
    ----------
    location : path or URL
        The store.
    storage_options : mapping, optional
        Passed to the fsspec file system of a URL.

    Returns
    -------
    The result, or the `Ratings`, that was saved.

    Examples
    --------
    >>> import tempfile
    >>> from big_trcm import svd
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     svd([[3, 0], [0, 4]], rank=2).save(f"{folder}/svd.zarr")
    ...     print(load(f"{folder}/svd.zarr").s)
    [4. 3.]
    """
    if holds_ratings(resolve(location), storage_options):
        return read_ratings(location, storage_options=storage_options)
    return load_result(location, SAVED_TYPES, storage_options=storage_options)
