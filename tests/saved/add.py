"""Add the samples that this version lacks: python -m tests.saved.add"""

import json
import tarfile
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from tests.saved.recipes import RECIPES

FOLDER = Path(__file__).parent
VERSION = tomllib.loads((FOLDER.parents[1] / "pyproject.toml").read_text("utf8"))["project"][
    "version"
]


def plain(value):
    """An answer with its labels, as JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, xr.DataArray):
        coords = {name: coord.values for name, coord in value.coords.items()}
        header = {"dims": value.dims, "units": value.attrs.get("units")}
        return plain(header | {"coords": coords, "values": value.values})
    if isinstance(value, pd.DataFrame | pd.Series):
        columns = {name: column.to_numpy() for name, column in pd.DataFrame(value).items()}
        return plain({"index": value.index, "columns": columns})
    if isinstance(value, pd.MultiIndex):
        return plain(value.to_frame(index=False))
    values = value.toarray() if scipy.sparse.issparse(value) else np.asarray(value)
    if values.dtype.kind == "M":
        values = np.datetime_as_string(values, "s")
    return values.tolist()


def answers_of(name, store):
    return plain(RECIPES[name].use(RECIPES[name].open(store)))


def _anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def add(name, sample):
    """Keep the store, and the answers of the result that it was written from."""
    with tempfile.TemporaryDirectory() as folder:
        store, answers = Path(folder, "store.zarr"), Path(folder, "answers.json")
        recipe = RECIPES[name]
        answers.write_text(json.dumps(plain(recipe.use(recipe.write(store)))))
        sample.parent.mkdir(exist_ok=True)
        with tarfile.open(sample, "x:xz") as archive:
            for path in (store, answers):
                archive.add(path, path.name, filter=_anonymous)


if __name__ == "__main__":
    for name in RECIPES:
        if not (sample := FOLDER / VERSION / f"{name}.tar.xz").exists():
            add(name, sample)
            print(f"Added {sample.relative_to(FOLDER)}")
