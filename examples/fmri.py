"""Faces against houses: from NIfTI images to a map of q-values, with time correlation modelled.

python examples/fmri.py [haxby] [--output FOLDER]

The folder holds bold.nii.gz, mask.nii.gz and attributes_literal.txt, which gives each volume's
condition and run: the slice of Haxby et al. (2001) that comes with PyMVPA, under CC BY-SA 3.0.
Without a folder, the example generates such files.
It needs big_trcm[nifti,plot].
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import nibabel
import numpy as np
import pandas as pd
import scipy.signal

import big_trcm as bt

TR = 2.5


def generate(folder: Path) -> Path:
    """Four runs of slow noise. One patch of 9 voxels prefers faces, and another houses."""
    rng = np.random.default_rng(0)
    blocks = np.concatenate([rng.permutation(["face", "house"] * 3) for _ in range(4)])
    conditions = np.concatenate([["rest"] * 6 + [kind] * 9 for kind in blocks])
    bold = 1000 + scipy.signal.lfilter([10], [1, -0.5], rng.normal(size=(16, 16, 1, 360)))
    for kind, patch in [("face", np.s_[2:5, 2:5]), ("house", np.s_[10:13, 10:13])]:
        bold[patch] += 20 * np.convolve(conditions == kind, [0, 0.1, 0.4, 0.35, 0.15])[:360]
    for name, values in [("bold", bold), ("mask", np.ones((16, 16, 1)))]:
        nibabel.Nifti1Image(values, np.diag([3.0, 3, 3, 1])).to_filename(folder / f"{name}.nii.gz")
    lines = [f"{kind} {volume // 90}\n" for volume, kind in enumerate(conditions)]
    (folder / "attributes_literal.txt").write_text("".join(lines))
    return folder


def events_of(volumes: pd.DataFrame) -> pd.DataFrame:
    """Each volume of a block is an event. With BIDS, pass the events.tsv files instead."""
    events = volumes.assign(onset=TR * volumes.groupby("run").cumcount(), duration=TR)
    return events[events.trial_type != "rest"]


def draw(folder: Path) -> None:
    """The slice with the most discoveries."""
    statistic, q = (
        nibabel.load(folder / f"{name}.nii.gz").get_fdata() for name in ("statistic", "q_value")
    )
    level, limit = (q <= 0.05).sum(axis=(0, 1)).argmax(), np.nanmax(np.abs(statistic))
    figure, ax = plt.subplots(layout="constrained")
    image = ax.imshow(statistic[..., level].T, "RdBu_r", vmin=-limit, vmax=limit, origin="lower")
    ax.plot(*np.nonzero(q[..., level] <= 0.05), "k.", markersize=3)
    ax.set(title="Face − house, with a dot where q ≤ 0.05", xlabel="i", ylabel="j")
    figure.colorbar(image, label="statistic")
    figure.savefig(folder / "map.png")
    plt.close(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("haxby", nargs="?", type=Path, help="the folder with Haxby's slice")
    parser.add_argument("--output", type=Path, default=Path("fmri-output"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    folder = args.haxby or generate(args.output)
    try:
        names = ["trial_type", "run"]
        volumes = pd.read_csv(folder / "attributes_literal.txt", sep=" ", names=names)
        bold, mask = folder / "bold.nii.gz", folder / "mask.nii.gz"
        x = bt.read_nifti(bold, mask, runs=volumes.run, tr=TR, high_pass=1 / 128)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    test = {"design": bt.event_design(events_of(volumes), like=x), "contrast": "face - house"}
    table = bt.row_tests(x, **test)
    for column in ("effect", "statistic", "q_value"):
        bt.write_nifti(table[column], args.output / f"{column}.nii.gz", like=x, overwrite=True)
    draw(args.output)

    found = table[table.q_value <= 0.05]
    print(f"{len(table)} voxels × {x.sizes['time']} volumes. At q = 0.05:")
    print(f"{(found.effect > 0).sum()} prefer faces, and {(found.effect < 0).sum()} prefer houses")
    print(f"The maps of effects, statistics and q-values are in {args.output.resolve()}")
    print("\nShare of made-up designs that find anything, which should be about 0.05 or less:")
    for method in ("gls", "t"):
        check = bt.null_check(x, **test, method=method, level=0.05, n_relabellings=20)
        print(f"{method:>4}: {check.error_rate:.2f} ± {check.std_error:.2f}")


if __name__ == "__main__":
    main()
