import pandas as pd
import pytest

from big_trcm.data.ratings import parsing, usual
from big_trcm.data.ratings.reading import read_ratings

HEAD = "note,user,film,rating,timestamp\nZoë,0,31,4.5,1260759144\n,12,1029,0.1,0\n"


@pytest.mark.parametrize(
    ("line", "is_scanned"),
    [
        ("a b,7,31,1.234,5\r\n\n", True),
        ("x,7,31,0.12345678901234,5", True),
        ("x,7,31,4.,5", True),
        ("x,7,31,0.12345678901234567,5", False),
        ("x,007,31,4,5", False),
        ("x,7,31,-4,5", False),
        ("x,7, 31,4,5", False),
        ("x,7,31,4e0,5", False),
        ('"x,7,31,4,5\n",8,31,4,5', False),
        ("x,7,31,4,5,", False),
        ("x,7,31,,5", False),
        ("x,7,31,4", False),
        ("x,7,31,4,5,6", False),
    ],
)
@pytest.mark.parametrize("separator", [",", "\t"])
def test_the_scanner_agrees_with_the_general_parser(
    line, is_scanned, separator, tmp_path, monkeypatch
):
    path, scan, scanned = tmp_path / "ratings.csv", usual.scan, []
    path.write_bytes((HEAD + line).replace(",", separator).encode())

    def outcome():
        try:
            return read_ratings(path).to_frame()
        except ValueError as error:
            return pd.DataFrame([str(error)])

    def watched(*arguments):
        scanned.append(scan(*arguments))
        return scanned[-1]

    general = outcome()
    monkeypatch.setattr(parsing, "WORTH_COMPILING", 0)
    monkeypatch.setattr(usual, "scan", watched)
    pd.testing.assert_frame_equal(outcome(), general, check_exact=True)
    assert any(scanned) == is_scanned
