import bz2
import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

from big_trcm.data.ratings import netflix, parsing
from big_trcm.data.ratings.reading import read_ratings

CLEAN = (
    "user,film,rating,date\nZoë,1029,4.5,2005-09-26\n007,31,0,2004-01-02\nNA,31,-1.25,2005-03-14\n"
)
EXPECTED = pd.DataFrame(
    {
        "row": ["Zoë", "007", "NA"],
        "column": [1029, 31, 31],
        "value": [4.5, 0, -1.25],
        "time": pd.to_datetime(["2005-09-26", "2004-01-02", "2005-03-14"]),
    }
)
BODY = CLEAN.partition("\n")[2]


def quoted(text, separator=","):
    lines = (separator.join(f'"{c}"' for c in line.split(",")) for line in text.splitlines())
    return "\n".join(lines)


def dated(time_format):
    text = CLEAN
    for time in EXPECTED.time:
        text = text.replace(f"{time:%Y-%m-%d}", time.strftime(time_format))
    return text


FORMS = {
    "clean": CLEAN,
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in ["\t", ";", "|", "::", " "]},
    "runs of spaces": CLEAN.replace(",", "   "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": quoted(CLEAN).replace(".", ","),
    "sep line": "sep=!\n" + CLEAN.replace(",", "!"),
    "titles": "Our ratings, all of them\nExported,2024\n,,,\n\n" + CLEAN,
    "no header": BODY,
    "byte-order mark": "\ufeff" + CLEAN,
    "joined files": BODY.replace("007", "\ufeff007"),
    "commented header": "#" + CLEAN,
    "title and no header": "Our ratings\n# Source: us\n" + BODY,
    "CR": CLEAN.replace("\n", "\r"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "padding": CLEAN.replace(",", " , "),
    "padded quotes": quoted(CLEAN, " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "one trailing separator": CLEAN.replace("02\n", "02,,\n"),
    "header case": " USER ,Film,Rating,DATE\n" + BODY,
    "ids with a point": CLEAN.replace("1029,", "1029.0,").replace("31,", "31.0,"),
    "ids with thousands": CLEAN.replace("1029", '"1,029"'),
    **{
        form: dated(form)
        for form in ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", '"%B %d, %Y"']
    },
    "named zone": dated("%a %b %d %Y 02:00:00 GMT+0200"),
    "zone": dated("%Y-%m-%dT02:00+02:00"),
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, name="r.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_ratings(tmp_path / name, **options)

    return write_and_read


def netflix_texts(table):
    return [
        f"{film}:\n" + "".join(f"{r.row},{r.value:.0f},{r.time:%F}\n" for r in group.itertuples())
        for film, group in table.groupby("column")
    ]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_file(form, read, assert_holds):
    assert_holds(read(FORMS[form]), EXPECTED)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_unicode_needs_no_option(encoding, read, assert_holds):
    assert_holds(read(CLEAN.encode(encoding)), EXPECTED)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_another_encoding_is_read_when_named(encoding, read, assert_holds):
    assert_holds(read(CLEAN.encode(encoding), encoding=encoding), EXPECTED)


@pytest.mark.parametrize("head", ["Report Q1 2024\nuser item rating time", "# user item rating"])
def test_titles_and_comments_above_numeric_ids(head, read):
    line = "1 2 3 4" if head.endswith("time") else "1 2 3"
    assert read(f"{head}\n{line}", time=False).to_frame().values.tolist() == [[1, 2, 3]]


def test_a_link_is_read_by_its_own_name_and_its_target_is_protected(tmp_path, assert_holds):
    (tmp_path / "objects").mkdir()
    (tmp_path / "objects/3f9a").write_bytes(gzip.compress(CLEAN.encode()))
    (link := tmp_path / "r.csv.gz").symlink_to("objects/3f9a")
    assert_holds(read_ratings(link), EXPECTED)
    with pytest.raises(ValueError, match="overlaps the input"):
        read_ratings(link, store=tmp_path / "objects", overwrite=True)


def test_options_settle_what_is_in_doubt(read, assert_holds):
    assert_holds(read(CLEAN.replace(",", "§"), separator="§"), EXPECTED)
    assert_holds(read(dated("%y%m%d"), time_format="%y%m%d"), EXPECTED)
    for header in ("", "a,b,c,d\n"):
        swapped = read(header + BODY, row=1, column=0, value=2, time=3)
        assert_holds(swapped, EXPECTED.rename(columns={"row": "column", "column": "row"}))
    for decimal, expected in ((",", 1.234), (".", 1234)):
        assert read("1;2;1,234", decimal=decimal).to_frame().value.item() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no ratings in .*r.csv: it is empty"),
        ("user,item,rating\n", "no ratings in .*r.csv"),
        ("who,item,rating\n1,2,3", "row id. Its columns are 'who', 'item', 'rating'"),
        ("user,item\n1,2", "rating. Its columns are 'user', 'item'"),
        ("1,2,3,4,5\n", "5 columns and no header"),
        ("1,2,1260759144,4\n", "4 columns and no header"),
        ("1;2\n", "line 1: found the cells"),
        ("a,b\nc,d,3\ne,f,4\n", "line 1: the rating is missing"),
        ("1,2,3\nuser,item,rating\n1,3,4\n", "line 2: the rating 'rating'"),
        (CLEAN + "\nx,1,inf,2005-01-01", "r.csv, line 6: the rating 'inf' is not a finite"),
        (CLEAN + "x,1,1e999,2005-01-01", "line 5: the rating '1e999' is not a finite"),
        (CLEAN + ",1,3,2005-01-01", "line 5: the row id is missing"),
        (CLEAN + "x,1", "line 5: the rating is missing"),
        (CLEAN + "x,1,4,5,2005-01-01", "line 5: found 5 cells where 4 belong"),
        ("user,item,rating,votes\n1,2,3,4\n2,3,4\n", "line 3: found 3 cells where 4 belong"),
        (CLEAN + '"x,1,4,2005-01-01\n"y,1,4,2005-01-01\n', "line 5: a quote is not closed"),
        (CLEAN + "x,1,4,2005-02-30", "line 5: the time '2005-02-30' is not a date"),
        (CLEAN + "x,1,4,12:30", "line 5: the time '12:30' is not a date"),
        ("1,2,3,01/02/2005", "line 1: the order of day and month .* time_format="),
        ("1,2,3,13/02/2005\n1,3,3,02/13/2005", "line 2: .* does not have the day first"),
        ("1;2;1.234", "line 1: .* decimal="),
        ("1;2;4,5\n1;3;2,5\n1;4;3.5", "line 3: the rating '3.5'"),
        (CLEAN.encode("cp1252"), "encoding="),
        ("Ratings for 2024\n1 2 3\n", "line 1: .* a title or a rating"),
        ("a,b,3\nuser,item,rating\nc,d,4\n", "line 2: the rating 'rating'"),
        (CLEAN + "x,1,4,Sep 26 10:00", "line 5: .* is not a date"),
        (b"1,2,3\n" * 5000 + b"\xe9,2,3\n", "line 5001: .* encoding="),
        ("1:\n5,3,2005-01-01\n2\n6,3,2005-01-01\n", "line 3: the rating is missing"),
        ("1:\n5,3,2005-01-01\n2:6,3,2005-01-01\n", "line 3: '2:6' is neither a heading"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_bad_text_is_named(text, message, read):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("last", ["007", "NA", "null", "1.0", "+5", "0x1f", "-0", str(2**70)])
def test_one_odd_id_keeps_the_whole_column_as_text(last, read, small_pieces):
    ids = [*map(str, range(600)), last]
    ratings = read("".join(f"{each},{2**62 + 1},3\n" for each in ids))
    assert list(ratings.row_labels) == sorted(ids)
    assert list(ratings.column_labels) == [2**62 + 1]


@pytest.mark.parametrize("name", ["r.csv", "r.csv.gz"])
@pytest.mark.parametrize(("seed", "end"), [(0, "\n"), (1, "\r\n")])
def test_blocks_are_never_cut_inside_quotes(
    seed, end, name, table, tmp_path, small_pieces, assert_holds
):
    rng = np.random.default_rng(seed)
    table["note"] = ["".join(rng.choice([*'ab,"\n ', "1,2,3\n"], 12)) for _ in table.index]
    table["row"] = [f'a "b",\n{each}' for each in table.row]
    table.to_csv(tmp_path / name, index=False, lineterminator=end)
    assert_holds(read_ratings(tmp_path / name), table.drop(columns="note"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_bad_line_in_a_later_block_has_its_number(pack, end, read, small_pieces):
    lines = ["user,item,rating", "", *(f"{k},1,3" for k in range(2000))]
    lines[1500] = "x,1,bad"
    with pytest.raises(ValueError, match="line 1501: the rating 'bad'"):
        read(pack(end.join(lines).encode()), "r.csv" if pack is bytes else "r.csv.gz")


def test_lists_patterns_and_compression(table, tmp_path, assert_holds):
    table[:400].to_csv(tmp_path / "ratings.csv.bz2")
    table[400:].iloc[:, ::-1].to_csv(tmp_path / "b.tsv.xz", sep="\t", index=False)
    for source in (tmp_path, f"{tmp_path}/*.*", sorted(tmp_path.iterdir())):
        assert_holds(read_ratings(source), table)
    with pytest.raises(FileNotFoundError, match="no file of ratings"):
        read_ratings(tmp_path / "*.dat")


@pytest.mark.parametrize("name", ["r.csv.gz", "r.csv.bz2", "r.zip", "r.parquet"])
def test_a_damaged_file_is_named(name, read):
    with pytest.raises(OSError, match=f"Cannot read .*{name}"):
        read(bz2.compress(CLEAN.encode())[:-9], name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("u.data", "196\t242\t3\t881250949\n"),
        ("ratings.dat", "196::242::3::881250949\n"),
        ("ratings.csv", "userId,movieId,rating,timestamp\r\n196,242,3.0,881250949\r\n"),
    ],
)
def test_movielens_directories_and_archives(name, text, tmp_path):
    (tmp_path / name).write_text(text, newline="")
    (tmp_path / "movies.csv").write_text("movieId,title,genres\n242,Kolya,Comedy\n")
    with zipfile.ZipFile(tmp_path / "ml.zip", "w") as archive:
        for each in ("movies.csv", name):
            archive.write(tmp_path / each, f"ml/{each}")
    for source in (tmp_path, tmp_path / "ml.zip"):
        assert read_ratings(source).to_frame().values.tolist() == [[196, 242, 3, 881250949]]


@pytest.mark.parametrize("worth_compiling", [0, 2**20])
def test_netflix_layouts(
    worth_compiling, table, tmp_path, read, small_pieces, monkeypatch, assert_holds
):
    monkeypatch.setattr(parsing, "WORTH_COMPILING", worth_compiling)
    table["value"] = table.value.round()
    texts = netflix_texts(table)
    (folder := tmp_path / "training_set").mkdir()
    for k, text in enumerate(texts):
        (folder / f"mv_{k:07}.txt").write_text(text.rstrip())
    (tmp_path / "probe.txt").write_text("1:\n30878\n")
    assert_holds(read_ratings(tmp_path), table)
    whole = "".join(texts)
    for form in (whole, whole.replace("\n", "\r\n"), whole.replace(":", ":,,").replace(",", ";")):
        assert_holds(read(form), table)
    (joined := tmp_path / "joined").mkdir()
    (joined / "all.txt").write_text(whole)
    (joined / "movie_titles.csv").write_text("1,2003,Dinosaur Planet\n")
    assert_holds(read_ratings(joined), table)
    (folder / "mv_0000007.txt").write_text("22:\n1,3,2005-01-01\n\n2,3,2005-02-29\n")
    with pytest.raises(ValueError, match=r"mv_0000007.txt, line 4: the time '2005-02-29'"):
        read_ratings(folder)


def test_the_netflix_kernel_agrees_with_arrow_or_declines(read, assert_holds):
    clean = b"12:\n1488844,3,2004-02-29\n7,0,2005-12-31\n"
    rng, n_accepted = np.random.default_rng(0), 0
    for _ in range(300):
        data = bytearray(clean)
        data[rng.integers(len(data) - 1)] = rng.choice(list(b"01239,:-\n x"))
        if batch := netflix.scan(bytes(data), True):
            n_accepted += 1
            rows, columns = (ids.distinct[ids.codes] for ids in (batch.rows, batch.columns))
            fields = {"row": rows, "column": columns, "value": batch.values, "time": batch.times}
            assert_holds(read(bytes(data)), pd.DataFrame(fields))
    assert 30 < n_accepted < 150
