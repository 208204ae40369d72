"""Gap filling and covariance models for large arrays with correlated rows and columns."""

from typing import Any

from big_trcm.conditioning.ace import ConditionalMean, conditional_mean
from big_trcm.covariance.glasso import graphical_lasso
from big_trcm.covariance.glasso_result import GraphicalLasso, GraphicalLassoPath
from big_trcm.covariance.sparse import SparseCovariance, sparse_covariance
from big_trcm.data.nifti.reading import read_nifti
from big_trcm.data.nifti.writing import write_nifti
from big_trcm.data.opening import open_array
from big_trcm.data.ratings.generating import GeneratedRatings, generate_ratings
from big_trcm.data.ratings.keeping import holds_ratings
from big_trcm.data.ratings.reading import read_ratings
from big_trcm.data.ratings.store import Ratings
from big_trcm.data.results import load_result
from big_trcm.decomposition.cur import CUR, cur
from big_trcm.decomposition.fraa import Completion, fraa, ifraa
from big_trcm.decomposition.svd import svd
from big_trcm.decomposition.svd_result import SVD
from big_trcm.decomposition.svd_standardizing import Lines
from big_trcm.decomposition.template import Template
from big_trcm.decomposition.tucker import Tucker, tucker
from big_trcm.engine.memory import MemoryBudgetError
from big_trcm.imputation.impute import Imputation, impute
from big_trcm.inference.decorrelation import decorrelate, eta
from big_trcm.inference.diagnosis import NullCheck, null_check
from big_trcm.inference.fdr import q_values
from big_trcm.inference.identity import IdentityTest, identity_test
from big_trcm.inference.row_tests import row_tests
from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, Identity, LowRankPlusDiagonal
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision
from big_trcm.linalg.stopping import ConvergenceWarning
from big_trcm.models.array_normal.fitting import fit_array_normal
from big_trcm.models.array_normal.model import ArrayNormal, ArrayPosterior
from big_trcm.models.fit_trcm import fit_trcm
from big_trcm.models.marginals import Marginal
from big_trcm.models.ratings.predictor import PREDICTOR_TYPES
from big_trcm.models.trcm import TRCM
from big_trcm.regression.curve import Curve
from big_trcm.regression.lars import dglars_path, lars_path
from big_trcm.regression.ridge import RidgePath, ridge_path
from big_trcm.regression.sparse_path import SparsePath
from big_trcm.storage.locations import Location, StorageOptions, resolve
from big_trcm.storage.record import DamagedStoreError

__all__ = [
    "CUR",
    "SVD",
    "TRCM",
    "ArrayNormal",
    "ArrayPosterior",
    "BlockDiagonal",
    "Completion",
    "ConditionalMean",
    "ConvergenceWarning",
    "Covariance",
    "DamagedStoreError",
    "Dense",
    "Diagonal",
    "GeneratedRatings",
    "GraphicalLasso",
    "GraphicalLassoPath",
    "Identity",
    "IdentityTest",
    "Imputation",
    "InverseCholesky",
    "LowRankPlusDiagonal",
    "MemoryBudgetError",
    "NullCheck",
    "Ratings",
    "RidgePath",
    "SparseCovariance",
    "SparsePath",
    "SparsePrecision",
    "Tucker",
    "conditional_mean",
    "cur",
    "decorrelate",
    "dglars_path",
    "eta",
    "fit_array_normal",
    "fit_trcm",
    "fraa",
    "generate_ratings",
    "graphical_lasso",
    "identity_test",
    "ifraa",
    "impute",
    "lars_path",
    "load",
    "null_check",
    "open_array",
    "q_values",
    "read_nifti",
    "read_ratings",
    "ridge_path",
    "row_tests",
    "sparse_covariance",
    "svd",
    "tucker",
    "write_nifti",
]

# The only classes that a saved result can ask for.
_SAVED_TYPES = (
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
    """
    if holds_ratings(resolve(location), storage_options):
        return read_ratings(location, storage_options=storage_options)
    return load_result(location, _SAVED_TYPES, storage_options=storage_options)
