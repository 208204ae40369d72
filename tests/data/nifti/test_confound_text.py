import numpy as np
import pytest

from big_trcm.data.nifti.confound_text import read_table

CLEAN = "csf\tfd\n1.5\tn/a\n-2\t0.25\n3e-2\t4\n"
VALUES = [[1.5, np.nan], [-2, 0.25], [0.03, 4]]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "c.txt").write_bytes(text.encode(encoding))
    return read_table(str(tmp_path / "c.txt"))


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace("\t", separator) for separator in ("\t", ",", ", ", ";", "|", "   ")),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\t\n\n"),
        CLEAN.replace("\n", "\t\t\n"),
        CLEAN.replace("n/a", ""),
        CLEAN.replace("n/a", "#N/A"),
        CLEAN.replace("\t", ";").replace(".", ","),
        "Confounds of run 1\n\n" + CLEAN,
        "Run\t1\n\n" + CLEAN,
        "# made by a script\n" + CLEAN,
        ",csf,fd\n0,1.5,\n1,-2,0.25\n2,0.03,4\n",
        '"csf" "fd"\n"1" 1.5 NA\n"2" -2 0.25\n"3" 0.03 4\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    table = read(tmp_path, text)
    assert list(table) == ["csf", "fd"]
    np.testing.assert_array_equal(table, VALUES)


@pytest.mark.parametrize("title", ["", "Motion\n", "Motion parameters of run 1\n"])
def test_realignment_parameters_have_no_header(tmp_path, title):
    table = read(tmp_path, title + "  1.5e+00   NaN\n -2.0e+00   2.5e-01\n  3.0e-02   4.0e+00\n")
    np.testing.assert_array_equal(table, VALUES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "7\n", "line 5: found 1 cells"),
        ("a\tb\n1,234\t2\n987\t3\n", "line 2: the comma in '1,234'"),
        ("a;b\n1.234;2,5\n987;3,5\n", "line 2: the comma in '2,5'"),
        ("a\t\tc\n1\t2\t3\n", "no name for column 2"),
        ("0,5\n1,25\n", "two columns, or one"),
        ("csf\tfd\n", "no rows of numbers"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_infinity_in_the_first_row_is_no_header(tmp_path):
    assert read(tmp_path, "a,b\ninf,2\n3,4\n")["a"].tolist() == [np.inf, 3]


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(ValueError, match="not UTF-8"):
        read(tmp_path, "é" + CLEAN, "cp1252")


def test_the_header_tells_two_columns_from_one_with_decimal_commas(tmp_path):
    np.testing.assert_array_equal(read(tmp_path, "a,b\n0,5\n1,25\n"), [[0, 5], [1, 25]])
    np.testing.assert_array_equal(read(tmp_path, "a\n0,5\n1,25\n"), [[0.5], [1.25]])


@pytest.mark.parametrize("cell", ["#DIV/0!", "about 3"])
def test_a_spoiled_first_row_is_neither_a_comment_nor_the_header(tmp_path, cell):
    table = read(tmp_path, f"a,b,c\n{cell},1,2\n3,4,5\n6,7,8\n")
    assert table["a"].tolist() == [cell, 3, 6]
