import numpy as np
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose

import big_trcm as bt

EVENTS = pd.DataFrame(
    {"onset": [-3, 20.3, 61], "duration": [9, 30, 2.5], "trial_type": ["a", "None", "a"]}
)


def study(*runs):
    volume = np.tile(np.arange(50), len(runs))
    along = {"run": np.repeat(runs, 50), "volume": volume, "seconds": 2.0 * volume}
    coords = {name: ("time", values) for name, values in along.items()}
    values = np.random.default_rng(0).normal(size=(60, len(volume)))
    return xr.DataArray(values, coords | {"time": np.arange(len(volume))}, ("voxel", "time"))


def response(seconds):
    return (6 * scipy.stats.gamma.pdf(seconds, 6) - scipy.stats.gamma.pdf(seconds, 16)) / 5


def test_blocks_and_impulses_are_convolved_with_the_canonical_response():
    x = study(0)
    seconds, moments = x.seconds.to_numpy() + 0.5, 20.3 + (np.arange(3000) + 0.5) / 100
    events = EVENTS.assign(duration=[0, 30, 0], modulation=[2, 1, -1])
    design = bt.event_design(events, x, slice_time=0.5)
    assert list(design) == ["None", "a", "constant 0"]
    assert_allclose(design["None"], response(seconds[:, None] - moments).sum(1) / 100, atol=1e-6)
    assert_allclose(design.a, 2 * response(seconds + 3) - response(seconds - 61), atol=1e-8)


def test_nilearns_design_matrix_is_accepted_and_agrees():
    first_level = pytest.importorskip("nilearn.glm.first_level")
    x = study(0)
    theirs = first_level.make_first_level_design_matrix(x.seconds.values, EVENTS, "spm", None)
    ours = bt.event_design(EVENTS, x)
    assert_allclose(ours, theirs, atol=0.03)
    tables = [bt.row_tests(x, design=each, contrast="a - None") for each in (ours, theirs)]
    assert_allclose(tables[0].statistic, tables[1].statistic, atol=0.25)


def test_files_lists_and_a_run_column_agree_and_follow_a_selection(tmp_path):
    x, tables = study("x", "y"), [EVENTS, EVENTS.assign(onset=EVENTS.onset + 5)]
    for number, table in zip((2, 10), tables, strict=True):
        table.to_csv(tmp_path / f"run-{number}_events.tsv", sep="\t", index=False)
    expected = bt.event_design(tables, x)
    assert_allclose(expected.a[50:], bt.event_design(tables[1], study(0)).a)
    pd.testing.assert_frame_equal(bt.event_design(tmp_path / "*.tsv", x), expected)
    joined = pd.concat([tables[1].assign(run="y"), tables[0].assign(run="x")])
    pd.testing.assert_frame_equal(bt.event_design(joined, x[:, ::3]), expected[::3])
    assert not bt.event_design([EVENTS, EVENTS[:0]], x).a[50:].any()


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (EVENTS, "1 tables, but the data has 2 runs"),
        (EVENTS.assign(run=[1, 1, 2]), r"nothing for the runs \[0\]"),
        ([EVENTS.drop(columns="duration")] * 2, "lack the columns.*duration"),
        ([EVENTS, EVENTS.assign(duration=[1, np.nan, 1])], "Run 1 has the event.*20.3"),
        ([EVENTS, EVENTS.assign(duration=-1)], "duration of 0 or more"),
        ([EVENTS, EVENTS.assign(onset=[120, 150, 180])], "from the start of each run"),
    ],
)
def test_bad_events_name_their_cause(events, message):
    with pytest.raises(ValueError, match=message):
        bt.event_design(events, study(0, 1))


def test_data_without_times_is_refused():
    with pytest.raises(ValueError, match="tr="):
        bt.event_design(EVENTS, study(0).drop_vars("seconds"))


def test_a_derivative_absorbs_a_small_delay():
    design = bt.event_design(EVENTS, study(0), derivatives=True)
    late = bt.event_design(EVENTS.assign(onset=EVENTS.onset + 0.5), study(0)).a
    assert np.abs(late - design.a).max() > 0.05
    assert_allclose(late, design.a - 0.5 * design["a derivative"], atol=0.015)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffonset\tduration\ttrial_type\r\n-3\t9\ta\r\n20.3\t30\tNone\r\n\r\n61\t2.5\ta\r\n",
        "Run 1\n\nOnset (s);Duration (s);Trial type;\n-3;9;a;\n20,3;30;None;\n61;2,5; a ;\n",
        '"onset" "duration" "trial_type"\n"1" -3 9 "a"\n"2" 20.3 30 "None"\n"3" 61 2.5 "a"\n',
        ",trial_type,onset,duration,run\n0,a,-3,9,01\n1,None,20.3,30,01\n2,a,61,2.5,01\n",
    ],
    ids=["Windows", "spreadsheet", "R", "pandas"],
)
def test_event_files_as_people_save_them(tmp_path, text):
    (tmp_path / "events.txt").write_bytes(text.encode())
    found, expected = (bt.event_design(each, study(1)) for each in (tmp_path / "*.txt", EVENTS))
    pd.testing.assert_frame_equal(found, expected)


def test_a_file_with_only_a_header_is_a_run_without_events(tmp_path):
    EVENTS[:0].to_csv(tmp_path / "events.tsv", sep="\t", index=False)
    design = bt.event_design([EVENTS, tmp_path / "events.tsv"], study(0, 1))
    assert design.a[:50].any()
    assert not design.a[50:].any()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("onset (ms),duration\n0,5\n", "no header with the columns"),
        ("onset,duration\n0,5\n20,3,5\n", "line 3: found 3 cells"),
        ("onset,duration\n0,5\nlate,5\n", "'late'.*line 3"),
        ("onset;duration\n1,500;5\n", "line 2: the comma in '1,500'"),
        ("onset,duration,Onset\n0,5,1\n", "several columns named 'onset'"),
        ("onset,duration,trial_type\n0,5,face\n9,5,Face\n", "'face'.*'Face'.*line 3"),
        ("onset,duration\n0,500\n9000,500\n18000,500\n", "Give onsets in seconds"),
    ],
)
def test_unclear_event_files_name_their_cause(tmp_path, text, message):
    (tmp_path / "events.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        bt.event_design(tmp_path / "events.csv", study(0))
