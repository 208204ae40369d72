import numpy as np
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose

import big_trcm as bt
from tests.samples import hide

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(8, 18)), columns=[f"s{k}" for k in range(18)])
SHEET = pd.DataFrame(
    {"arm": ["a", "b", "c"] * 6, "sex": ["f"] * 9 + ["m"] * 9, "age": RNG.uniform(20, 70, 18)},
    X.columns,
)
SHUFFLED = SHEET.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("formula", "contrast"),
    [
        ("age", None),
        ("arm + age", {"arm[T.c]": 1, "arm[T.b]": -1}),
        ("sex * age", "age + 0.5 * sex[T.m]:age"),
        ("0 + arm + sex", "arm[a] - arm[c]"),
    ],
)
def test_formulas_with_gaps_match_statsmodels(formula, contrast):
    pytest.importorskip("formulaic")
    models = pytest.importorskip("statsmodels.formula.api")
    x = X.where(~np.isnan(hide(X.to_numpy(), 0.1)))
    table = bt.row_tests(x, design=f"~ {formula}", samples=SHUFFLED, contrast=contrast, method="t")
    text = "arm[T.c] - arm[T.b]" if isinstance(contrast, dict) else contrast or "age"
    for row in (0, 7):
        expected = models.ols(f"y ~ {formula}", SHEET.assign(y=x.loc[row])).fit().t_test(text)
        wanted = [np.squeeze(each) for each in (expected.effect, expected.sd, expected.pvalue)]
        assert_allclose(table.loc[row, ["effect", "std_error", "p_value"]].tolist(), wanted, 1e-10)


def test_every_way_of_naming_groups_gives_the_same_test():
    values = X.to_numpy()
    expected = scipy.stats.ttest_ind(values[:, 9:], values[:, :9], axis=1).statistic
    coords = {"sample": X.columns, "sex": ("sample", SHEET.sex.tolist())}
    labelled = xr.DataArray(values, coords, ("gene", "sample"))
    indicators = pd.get_dummies(SHUFFLED.sex)
    for x, options in [
        (X, {"groups": SHUFFLED.sex}),
        (X, {"groups": SHUFFLED.sex.to_dict() | {"unused": "x"}}),
        (X, {"groups": "sex", "samples": SHUFFLED}),
        (X, {"design": indicators, "contrast": "m - f"}),
        (X, {"design": indicators.assign(redundant=1), "contrast": [-1, 1, 0]}),
        (X.T, {"groups": SHUFFLED.sex, "dim": 0}),
        (labelled, {"groups": "sex"}),
        (labelled, {"groups": labelled.sex[::-1]}),
        (values, {"groups": SHEET.sex.tolist()}),
    ]:
        assert_allclose(bt.row_tests(x, method="t", **options).statistic, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": ["a"] * 18}, "only one group, 'a'"),
        ({"groups": SHEET.arm}, "Say what to test"),
        ({"groups": SHEET.arm, "contrast": "a - d"}, "must be one of"),
        ({"groups": SHEET.arm, "contrast": [1, -1]}, "one finite weight for each"),
        ({"groups": SHEET.sex.mask(SHEET.age > 60)}, "none missing"),
        ({"groups": [0, 1] * 8}, "16 entries, but the data has 18"),
        ({"groups": SHEET.sex.drop("s3")}, r"no entry for the sample labels \['s3'\]"),
        ({"groups": SHEET.sex.rename({"s3": "s4"})}, r"duplicate sample labels \['s4'\]"),
        ({"groups": "weight", "samples": SHEET}, "'weight' is not among"),
        ({"groups": SHEET.sex, "design": SHEET.age}, "not both"),
        ({"design": SHEET, "contrast": "age"}, "'arm' must hold finite numbers"),
        ({"design": SHEET[["age"]].assign(days=365 * SHEET.age), "contrast": "age"}, "confounded"),
        ({"design": np.eye(18), "contrast": 0}, "none to estimate a variance"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        bt.row_tests(X, **options)


def test_duplicate_labels_in_the_data_are_named():
    with pytest.raises(ValueError, match=r"The data has the duplicate sample labels \['s1'\]"):
        bt.row_tests(X.rename(columns={"s0": "s1"}), SHEET.sex)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("~ weight", "does not fit a sample table"),
        ("age ~ sex", "one right-hand side"),
        ("~ I(age + 1)", "not allowed"),
        ("~ sex + batch", "confounded"),
        ("~ sex + gappy", "gappy"),
    ],
)
def test_bad_formulas_name_their_cause(formula, message):
    pytest.importorskip("formulaic")
    sheet = SHEET.assign(batch=list("pppqqqrrrssstttuuu"), gappy=SHEET.age.mask(SHEET.age > 60))
    with pytest.raises(ValueError, match=message):
        bt.row_tests(X, design=formula, samples=sheet, contrast="sex[T.m]")


def test_labels_are_also_found_in_a_column_of_the_sheet_and_in_shuffled_numbers():
    expected = scipy.stats.ttest_ind(X.iloc[:, 9:], X.iloc[:, :9], axis=1).statistic
    sheet = SHUFFLED.reset_index(names="sample")
    table = bt.row_tests(X, "sex", samples=sheet, method="t")
    assert_allclose(table.statistic, expected)
    with pytest.raises(ValueError, match=r"no entry for the sample labels \['s3'\]"):
        bt.row_tests(X, "sex", samples=sheet.replace("s3", "S3"))
    numbered = pd.DataFrame(X.to_numpy()).sample(frac=1, axis=1, random_state=0)
    table = bt.row_tests(numbered, SHEET.sex.reset_index(drop=True), method="t")
    assert_allclose(table.statistic, expected)
