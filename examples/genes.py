"""Find the genes that differ between two groups of samples.

With no path, it makes up a study in which hidden factors blur every gene.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import big_trcm as bt
import big_trcm.plot  # Without matplotlib, stop now rather than after the work.


def made_up_study() -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 40)) + rng.normal(size=(3000, 3)) @ rng.normal(size=(3, 40))
    x[:200, 20:] += rng.choice([-1.2, 1.2], (200, 1))
    genes = [f"{'changed' if number < 200 else 'unchanged'} {number}" for number in range(3000)]
    return pd.DataFrame(x, genes), np.repeat(["control", "treated"], 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path",
        nargs="?",
        help="an .npz file with X (genes by samples), labels and, if named, genes",
    )
    parser.add_argument("--contrast", help="with more than two groups, such as 'RENAL - COLON'")
    parser.add_argument("--output", type=Path, default=Path("genes-output"))
    args = parser.parse_args()

    if args.path:
        try:
            with np.load(args.path) as study:
                expression, labels = pd.DataFrame(study["X"], study.get("genes")), study["labels"]
        except (OSError, KeyError, TypeError, ValueError) as error:
            parser.error(f"{args.path} must be an .npz file with X and labels: {error}")
    else:
        expression, labels = made_up_study()

    test = {"groups": labels, "contrast": args.contrast}
    try:
        table = bt.row_tests(expression, **test)
    except ValueError as error:
        parser.error(str(error).replace("contrast=", "--contrast"))
    print(table.sort_values("p_value").head(10).drop(columns="flag").to_string())
    print(table.attrs.get("note", ""))

    trusting = bt.row_tests(expression, **test, null="theoretical")
    print(f"Genes at q = 0.1: {(table.q_value <= 0.1).sum()}")
    print(f"If the samples are taken to be independent: {(trusting.q_value <= 0.1).sum()}")
    print(f"On made-up groups: {bt.null_check(expression, **test, n_relabellings=20)}")

    args.output.mkdir(parents=True, exist_ok=True)
    table.to_csv(args.output / "genes.csv")
    table.plot().savefig(args.output / "tests.png")
    print(f"The table and the picture are in {args.output.resolve()}")


if __name__ == "__main__":
    main()
