"""Error rates and power of `row_tests` on time series, beside nilearn's AR(1) GLM and the t test.

python benchmarks/row_tests_fmri.py [--haxby FOLDER] [--toy]

The folder holds bold.nii.gz, mask.nii.gz and attributes_literal.txt: the slice of Haxby et al.
(2001) that comes with PyMVPA. All methods get the same design, and reject by step-up at 0.05.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.signal
import scipy.stats
import xarray as xr
from harness import row, table
from nilearn.glm import compute_contrast
from nilearn.glm.first_level import run_glm
from threadpoolctl import threadpool_limits

import big_trcm as bt
from big_trcm.data.nifti.cleaning import removed_bases

LEVEL, TR = 0.05, 2.0
METHODS = ["row_tests", "nilearn AR(1)", "t test"]
NOISES = ["one AR(1)", "AR(1) by voxel", "ARMA by voxel", "shared, uneven runs"]


def tested(method, x, design, contrast):
    """The statistics and two-sided p-values. ``contrast`` maps columns to weights."""
    if method != "nilearn AR(1)":
        options = {"method": "t"} if method == "t test" else {}
        found = bt.row_tests(x, design=design, contrast=contrast, **options)
        return found.statistic.to_numpy(), found.p_value.to_numpy()
    # nilearn is told what was removed from the data, whose bases span the runs' constants.
    terms = design.filter(regex="^(?!constant)")
    removed = scipy.linalg.block_diag(*(basis for _, basis in removed_bases(x.coords)))
    matrix = np.hstack([terms, removed]) if removed.size else design.to_numpy()
    weights = np.zeros(matrix.shape[1])
    weights[terms.columns.get_indexer(list(contrast))] = list(contrast.values())
    found = compute_contrast(*run_glm(x.to_numpy().T.astype(float), matrix, "ar1"), weights, "t")
    return found.stat(), 2 * scipy.stats.t.sf(np.abs(found.stat()), found.dof)


def rejected(p):
    return scipy.stats.false_discovery_control(p) <= LEVEL


def mean_and_error(values):
    return f"{np.mean(values):.3f} ± {scipy.stats.sem(np.asarray(values, float)):.3f}"


def made_up_events(kind, n_runs, seconds, rng):
    """Blocks are 10 to 30 s on and as long off. Brief events come 4 to 12 s apart."""
    if kind == "brief events":
        onsets, length = np.cumsum(rng.uniform(4, 12, (n_runs, int(seconds / 4))), axis=1), 1.0
    else:
        length = rng.uniform(10, 30)
        starts = rng.uniform(-2 * length, 0, 1 if kind == "blocks, same in each run" else n_runs)
        onsets = np.resize(starts, n_runs)[:, None] + np.arange(0, seconds + 60, 2 * length)
    return [pd.DataFrame({"onset": each[each < seconds], "duration": length}) for each in onsets]


def read_haxby(folder):
    volumes = pd.read_csv(folder / "attributes_literal.txt", sep=" ", names=["trial_type", "run"])
    images = folder / "bold.nii.gz", folder / "mask.nii.gz"
    x = bt.read_nifti(*images, runs=volumes.run, high_pass=1 / 128)
    blocks = volumes.assign(onset=x.seconds).query("trial_type != 'rest'")
    events = blocks.groupby(["run", "trial_type"]).onset.min().reset_index()
    return x, events.assign(duration=22.5)


def haxby(folder, count, methods):
    x, events = read_haxby(folder)
    # The labels in this file seem to allow for the response's delay: earlier onsets fit better.
    timings = {"as labelled": events, "5 s earlier": events.assign(onset=events.onset - 5)}
    tasks = {name: bt.event_design(each, x) for name, each in timings.items()}
    contrasts = {"face - house": {"face": 1, "house": -1}}
    contrasts["all against rest"] = dict.fromkeys(events.trial_type, 1)
    columns = ("method", "voxels found", "of those, with nilearn's sign", "correlation with it")
    table(f"Haxby, {len(x)} voxels", "contrast", "task's onsets", *columns)
    for contrast, name in itertools.product(contrasts, tasks):
        found = {method: tested(method, x, tasks[name], contrasts[contrast]) for method in METHODS}
        theirs = found["nilearn AR(1)"][0]
        for method, (ours, p) in found.items():
            agree = (ours * theirs > 0)[rejected(p)]
            row(contrast, name, method, len(agree), agree.sum(), np.corrcoef(ours, theirs)[0, 1])

    title = f"Haxby, {count} made-up designs beside the task"
    title += ": share of analyses that find anything / share of p below 0.05"
    table(title, "task's onsets", "made-up design", *methods)
    kinds = ["blocks", "blocks, same in each run", "brief events"]
    for name, kind in [*itertools.product(["as labelled"], kinds), ("5 s earlier", kinds[1])]:
        rng, found = np.random.default_rng(0), {method: [] for method in methods}
        for _ in range(count):
            fake = bt.event_design(made_up_events(kind, 12, 300, rng), x).event
            for method in methods:
                p = tested(method, x, tasks[name].assign(event=fake), {"event": 1})[1]
                found[method].append((rejected(p).any(), np.mean(p < 0.05)))
        scores = [np.transpose(each) for each in found.values()]
        row(name, kind, *(f"{mean_and_error(any_)} / {low.mean():.3f}" for any_, low in scores))


def simulated_noise(noise, n_voxels, n_runs, length, rng):
    """Voxels differ in their size of noise, and but for the first kind in its spectrum."""
    levels = {"one AR(1)": [0.4], "AR(1) by voxel": np.linspace(0, 0.7, 20)}
    poles = levels.get(noise, np.linspace(0.5, 0.9, 20))
    shocks = rng.standard_normal((n_voxels, n_runs, length + 50))
    if noise == "shared, uneven runs":
        shared = rng.standard_normal((5, n_runs, length + 50))
        shocks += np.tensordot(rng.normal(0.2, 0.3, (n_voxels, 5)), shared, 1)
        shocks *= rng.lognormal(0, 0.3, (n_runs, 1))
    for voxels, pole in zip(
        np.array_split(rng.permutation(n_voxels), len(poles)), poles, strict=True
    ):
        zero = 0 if noise in levels else -pole * rng.uniform(0.4, 0.9)
        shocks[voxels] = scipy.signal.lfilter([1, zero], [1, -pole], shocks[voxels])
    return shocks[:, :, 50:].reshape(n_voxels, -1) * rng.lognormal(0, 0.5, (n_voxels, 1))


def simulated_study(noise, kind, n_voxels, n_runs, length, rng):
    """A tenth of the voxels have an effect of about four standard errors."""
    volume = np.tile(np.arange(length), n_runs)
    along = {"run": np.repeat(np.arange(n_runs), length), "volume": volume, "seconds": TR * volume}
    values = simulated_noise(noise, n_voxels, n_runs, length, rng)
    x = xr.DataArray(
        values, {key: ("time", each) for key, each in along.items()}, ("voxel", "time")
    )
    design = bt.event_design(made_up_events(kind, n_runs, TR * length, rng), x)
    spreads = values.std(axis=1)
    error = np.std(values @ np.linalg.pinv(design)[0] / spreads)
    active = np.arange(n_voxels) < n_voxels // 10
    sizes = 4 * error * spreads * active * rng.choice([-1, 1], n_voxels)
    return x + np.outer(sizes, design.event), design, active


def score(p, active):
    found = rejected(p)
    return found[~active].sum() / max(found.sum(), 1), found[active].mean()


def scores_as_text(scores):
    false, power = np.transpose(scores)
    return f"{mean_and_error(false)} / {power.mean():.2f}"


def simulations(count, n_voxels, noises, methods):
    title = f"Simulated series, {n_voxels} voxels, {count} studies"
    table(f"{title}: false discovery proportion / power", "noise", "design", "volumes", *methods)
    plans = [("blocks", 1, 160), ("brief events", 1, 160), ("blocks, same in each run", 4, 120)]
    for noise, (kind, n_runs, length) in itertools.product(noises, plans):
        rng, scores = np.random.default_rng(0), {method: [] for method in methods}
        for _ in range(count):
            x, design, active = simulated_study(noise, kind, n_voxels, n_runs, length, rng)
            for method in methods:
                scores[method].append(score(tested(method, x, design, {"event": 1})[1], active))
        row(noise, kind, f"{n_runs} × {length}", *map(scores_as_text, scores.values()))


def half_active(count, n_voxels):
    """Each column is one subject's map. Here nilearn's model would be the t test."""
    title = f"One-sample tests with half of {n_voxels} voxels active, 20 subjects, {count} studies"
    table(f"{title}: false discovery proportion / power", "noise", "effect", "row_tests", "t test")
    active = np.arange(n_voxels) < n_voxels // 2
    # The least and greatest size, and the spread of the subjects' gains.
    effects = {"0.5": (0.5, 0.5, 0), "1": (1, 1, 0), "3": (3, 3, 0), "-2 to 2": (-2, 2, 0)}
    effects["0 to 2, varying by subject"] = (0, 2, 0.5)
    noises = ["independent", "smooth", "shared factors"]
    for noise, (name, (low, high, spread)) in itertools.product(noises, effects.items()):
        rng, scores = np.random.default_rng(0), {"gls": [], "t": []}
        for _ in range(count):
            x = rng.standard_normal((n_voxels, 20))
            if noise == "smooth":
                x = scipy.signal.lfilter([np.sqrt(1 - 0.9**2)], [1, -0.9], x, axis=0)
            if noise == "shared factors":
                x = 0.8 * x + rng.normal(0.2, 0.3, (n_voxels, 3)) @ rng.standard_normal((3, 20))
            x += np.outer(active * rng.uniform(low, high, n_voxels), rng.normal(1, spread, 20))
            for method, found in scores.items():
                found.append(score(bt.row_tests(x, method=method).p_value, active))
        row(noise, name, *map(scores_as_text, scores.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--haxby", type=Path, help="the folder with Haxby's slice")
    parser.add_argument("--designs", type=int, default=200, help="made-up designs of each kind")
    parser.add_argument("--studies", type=int, default=40, help="simulated studies in each row")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--toy", action="store_true", help="run for seconds")
    args = parser.parse_args()
    with threadpool_limits(1):  # The matrices are small.
        if args.haxby:
            haxby(args.haxby, 2 if args.toy else args.designs, args.methods)
        if args.toy:
            simulations(2, 60, NOISES[-1:], args.methods)
            half_active(2, 60)
        else:
            simulations(args.studies, 2000, NOISES, args.methods)
            half_active(args.studies, 2000)


if __name__ == "__main__":
    main()
