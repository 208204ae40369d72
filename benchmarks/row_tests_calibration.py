"""The false discovery proportion and power of `row_tests`, the t test, limma and sva + limma.

Every method sees the same replicates, and rejects by the step-up rule at 0.10. With `--results`,
finished replicates are appended to a file, from which a later run resumes.
"""

import argparse
import contextlib
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.stats
from harness import row, table
from row_tests_designs import REAL, SIMULATED, Case, cases, column_covariance, draw, r_peers

import big_trcm as bt

LEVEL = 0.1
METHODS = ["row_tests", "t test", "limma", "sva + limma", "true covariance"]
BATCH = 10


def p_values(method: str, case: Case, x: np.ndarray, groups: np.ndarray, limma: Callable):
    if method == "row_tests":
        return bt.row_tests(x, groups).p_value.to_numpy()
    if method == "t test":
        return scipy.stats.ttest_ind(x[:, groups == 1], x[:, groups == 0], axis=1).pvalue
    if method == "true covariance":
        design = np.column_stack([np.ones(len(groups)), groups])
        pull = np.linalg.solve(column_covariance(case), design)
        covariance = np.linalg.inv(design.T @ pull)
        return 2 * scipy.stats.norm.sf(np.abs(x @ (pull @ covariance[1])) / covariance[1, 1] ** 0.5)
    return limma(x, groups, sva=method == "sva + limma")[1]


def score(p: np.ndarray, changed: np.ndarray) -> tuple[float, float]:
    """The false discovery proportion, and the power. A constant row has no p-value."""
    found = scipy.stats.false_discovery_control(np.nan_to_num(p, nan=1)) <= LEVEL
    true = (found & changed).sum()
    return (found.sum() - true) / max(found.sum(), 1), true / max(changed.sum(), 1)


class Scores:
    """The scores of each case and method, in the order of their seeds."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.found = path, defaultdict(list)
        for line in path.read_text().splitlines() if path and path.exists() else []:
            case, method, scores = json.loads(line)
            self.found[case, method] += scores

    def extend(self, case: Case, method: str, count: int, data: Path, limma: Callable) -> None:
        done = self.found[case.name, method]
        for start in range(len(done), count, BATCH):
            studies = (draw(case, seed, data) for seed in range(start, min(start + BATCH, count)))
            scores = [score(p_values(method, case, x, g, limma), truth) for x, g, truth in studies]
            done += scores
            if self.path:
                with self.path.open("a") as file:
                    print(json.dumps([case.name, method, scores]), file=file)

    def cell(self, case: Case, method: str, usual_count: int) -> str:
        scores = np.array(self.found[case.name, method])
        if len(scores) < 2:
            return ""
        (false, power), errors = scores.mean(axis=0), scipy.stats.sem(scores)
        text = f"{false:.3f} ± {errors[0]:.3f}"
        text += f" / {power:.2f} ± {errors[1]:.2f}" if case.share else ""
        return text + (f" (n = {len(scores)})" if len(scores) != usual_count else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="two replicates of a few cases, no R")
    parser.add_argument("--data", type=Path, help="a folder with golub.npz and nci60.npz")
    parser.add_argument("--results", type=Path, help="a file to append to and resume from")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--base", action="store_true", help="only the base setting of each noise")
    parser.add_argument("--noise", nargs="*", choices=SIMULATED + REAL, help="only these")
    args = parser.parse_args()
    if args.toy:
        args.methods, args.replicates, args.base = METHODS[:2], 2, True
    scores, everything = Scores(args.results), []
    needs_r = any("limma" in method for method in args.methods)
    with r_peers() if needs_r else contextlib.nullcontext() as limma:
        for noise in args.noise or SIMULATED + (REAL if args.data else []):
            shown = METHODS if noise == "aligned AR" else METHODS[:-1]
            table(f"{noise}: false discovery proportion / power", "setting", *shown)
            for case in cases(noise)[: 1 if args.base else None]:
                for method in (method for method in shown if method in args.methods):
                    scores.extend(case, method, args.replicates, args.data, limma)
                row(case.setting, *(scores.cell(case, name, args.replicates) for name in shown))
                everything.append(case)
    table("Over all cases", "method", "cases", "mean false discovery proportion", "largest")
    for method in METHODS[:-1]:
        found = [scores.found[case.name, method] for case in everything]
        if means := [np.mean(each, axis=0)[0] for each in found if each]:
            row(method, len(means), f"{np.mean(means):.3f}", f"{max(means):.3f}")


if __name__ == "__main__":
    main()
