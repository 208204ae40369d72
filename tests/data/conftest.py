import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr


@pytest.fixture
def field():
    """A small labelled field with one gap and one real zero."""
    values = np.arange(60.0).reshape(3, 4, 5) / 2
    values[1, 2, 3] = np.nan
    coords = {
        "time": pd.date_range("2001-01-01", periods=3, unit="ns"),
        "y": ("y", [10.0, 20.0, 30.0, 40.0], {"units": "km"}),
        "area": (("y", "x"), np.arange(20.0).reshape(4, 5)),
        "depth": 5.0,
    }
    return xr.DataArray(values, coords, ("time", "y", "x"), name="sst", attrs={"units": "K"})


@pytest.fixture(
    params=[
        pd.RangeIndex(3),
        pd.RangeIndex(9, 3, -2, name="countdown"),
        pd.Index(["b", "", "ü/x"], name="gene id"),
        pd.Index(["b", None, "b"]),
        pd.Index(["b", "c", "\udcff"], dtype=object),
        pd.Index([1, "1", ("a", 2.5)], tupleize_cols=False, name=7),
        pd.Index([2**62 + 1, None, 3], dtype="Int64"),
        pd.Index([0.5, np.nan, np.inf]),
        pd.Index([True, False, True]),
        pd.date_range("2020-03-28", periods=3, tz="Europe/Paris", name="when"),
        pd.DatetimeIndex(["2001-01-01 00:00:00.000000001", None, "1950-01-01"]),
        pd.Index(pd.date_range("2020-01-01", periods=3).date),
        pd.to_timedelta([1, 2, None], unit="h"),
        pd.period_range("2020-01", periods=3, freq="M"),
        pd.interval_range(0, 3),
        pd.CategoricalIndex(["lo", "hi", None], ["lo", "mid", "hi"], ordered=True),
        pd.MultiIndex.from_product([["a"], [3, 1, 2]], names=["site name", "run"]),
        pd.MultiIndex.from_arrays([pd.to_datetime([0, 7, 9], utc=True), list("xxy")]),
        pd.MultiIndex.from_arrays([[1, 2, 3], list("abc")], names=[1, 0]),
    ],
    ids=lambda index: f"{type(index).__name__}-{index.dtype}",
)
def index(request):
    """Three labels, of each kind that pandas has."""
    return request.param


class _Handler(SimpleHTTPRequestHandler):
    """Serves byte ranges and lists no directories, like a bucket on the web."""

    def do_GET(self):
        if "Range" not in self.headers:
            return super().do_GET()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = Path(self.translate_path(self.path)).read_bytes()[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)

    def list_directory(self, path):
        self.send_error(404)

    def log_message(self, *args):
        pass


@pytest.fixture
def web(tmp_path):
    """The URL at which ``tmp_path`` is served."""
    pytest.importorskip("aiohttp")
    handler = functools.partial(_Handler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
