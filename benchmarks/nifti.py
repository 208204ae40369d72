"""`read_nifti` beside nilearn's masker and a plain nibabel loop, and its memory as runs are added.

python benchmarks/nifti.py [--toy]

The runs are noisy int16 volumes of a head on an empty background, gzipped by nibabel.
"""

import argparse
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
from harness import row, table, timed, watched
from threadpoolctl import threadpool_limits

import big_trcm as bt

TR, HIGH_PASS = 2.0, 1 / 128


def make_study(folder, shape, n_runs):
    """The paths of the runs, which are links to one file, and of the mask."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    radius = np.sqrt(
        sum(np.square(axis) for axis in np.ix_(*(np.linspace(-1, 1, n) for n in shape[:3])))
    )
    head = radius < 1
    data = np.zeros(shape, "int16")
    noise = rng.standard_normal((head.sum(), shape[3]), "float32")
    data[head] = rng.uniform(500, 1500, (head.sum(), 1)) + 20 * noise
    image = nibabel.Nifti1Image(data, np.diag([3.0, 3, 3, 1]))
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = TR
    paths = [folder / f"run-{k}.nii.gz" for k in range(n_runs)]
    image.to_filename(paths[0])
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    mask = folder / "mask.nii.gz"
    nibabel.Nifti1Image((radius < 0.8).astype("uint8"), image.affine).to_filename(mask)
    return paths, mask


def nibabel_loop(paths, mask, threads=1):
    inside = nibabel.load(mask).get_fdata() > 0
    with ThreadPoolExecutor(threads) as pool:
        runs = pool.map(lambda path: np.asarray(nibabel.load(path).dataobj)[inside], paths)
        return np.concatenate(list(runs), axis=1, dtype="float32")


def nilearn_masker(paths, mask, confounds=None, jobs=1):
    from nilearn.maskers import MultiNiftiMasker

    cleaning = {}
    if confounds is not None:
        cleaning = {"detrend": True, "high_pass": HIGH_PASS, "t_r": TR}
        cleaning["clean_args"] = {"filter": "cosine"}
    masker = MultiNiftiMasker(
        mask, standardize=None, dtype="float32", n_jobs=jobs, reports=False, **cleaning
    )
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1 if jobs > 1 else None):
        return np.concatenate(masker.fit().transform(paths, confounds=confounds)).T


def compare(title, methods, repeats):
    """The first method is the one that the others are set against."""
    table(title, "method", "seconds", "× the first", "largest difference")
    first = None
    for name, method in methods.items():
        seconds, values = timed(method, repeats)
        values = np.asarray(values)
        first = first or (seconds, values)
        row(name, seconds, seconds / first[0], float(np.abs(values - first[1]).max()))


def speed(folder, shape, n_runs, toy):
    paths, mask = make_study(folder / "speed", shape, n_runs)
    ours = partial(bt.read_nifti, paths, mask)
    stored = partial(ours, folder / "speed.zarr", overwrite=True)
    masker = partial(nilearn_masker, paths, mask)
    jobs = [1] if toy else [1, 2]
    title = f"{n_runs} gzipped runs of {' × '.join(map(str, shape))}"
    methods = {"read_nifti": ours, "read_nifti, into Zarr": stored}
    methods |= {f"nibabel loop, {n} thread(s)": partial(nibabel_loop, paths, mask, n) for n in jobs}
    methods |= {f"nilearn masker, {n} job(s)": partial(masker, jobs=n) for n in jobs}
    compare(f"Masking {title}", methods, 1 if toy else 2)

    confounds = list(np.random.default_rng(1).normal(size=(n_runs, shape[3], 6)))
    cleaning = {"drift": 1, "high_pass": HIGH_PASS, "confounds": confounds}
    methods = {
        "read_nifti": partial(ours, **cleaning),
        "read_nifti, into Zarr": partial(stored, **cleaning),
    }
    methods |= {f"nilearn masker, {n} job(s)": partial(masker, confounds, n) for n in jobs}
    compare("The same, removing a trend, cosines and six confounds", methods, 1)


def read_watched(paths, mask, store):
    with watched() as usage:
        seconds, x = timed(partial(bt.read_nifti, paths, mask, store))
    return x.nbytes / 1e6, seconds, usage.driver


def memory(folder, shape, counts):
    paths, mask = make_study(folder / "memory", shape, max(counts))
    title = f"Runs of {' × '.join(map(str, shape))} into Zarr, each time in a new process"
    table(title, "runs", "result MB", "seconds", "peak MB")
    for count in counts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(read_watched, paths[:count], mask, folder / f"{count}.zarr")
            row(count, *job.result())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="run for seconds")
    toy = parser.parse_args().toy
    with tempfile.TemporaryDirectory() as folder:
        memory(Path(folder), (8, 8, 8, 40) if toy else (48, 56, 40, 100), [3] if toy else [20, 200])
        speed(Path(folder), (8, 8, 8, 40) if toy else (64, 64, 40, 200), 2 if toy else 6, toy)


if __name__ == "__main__":
    main()
