"""Tune a support vector machine on scikit-learn's digits, one Slurm array element for each setting.

python examples/sweep.py            # on Slurm where there is one, otherwise on this machine
python examples/sweep.py --dry-run  # on this machine, one setting at a time
"""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

import picklesubmit as ps

SETTINGS = ps.grid(C=[0.1, 1.0, 10.0], gamma=[1e-4, 1e-3, 1e-2])


def accuracy(C: float, gamma: float) -> float:
    images, digits = load_digits(return_X_y=True)
    return float(cross_val_score(SVC(C=C, gamma=gamma), images, digits, cv=3).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune a support vector machine on the digits data.")
    parser.add_argument("--dry-run", action="store_true", help="run on this machine and queue nothing")
    dry_run = parser.parse_args().dry_run

    sweep = ps.submit_array(accuracy, SETTINGS, name="digits", time="10m", dry_run=dry_run)
    scores = sweep.results()

    print(f"{'rank':>4}  {'C':>5}  {'gamma':>6}  {'accuracy':>8}")
    ranked = sorted(zip(scores, SETTINGS, strict=True), key=lambda pair: -pair[0])
    for rank, (score, setting) in enumerate(ranked, start=1):
        print(f"{rank:>4}  {setting['C']:>5g}  {setting['gamma']:>6g}  {score:>8.6f}")
    print('\nAny process in this directory can get these again with ps.load("digits").results().')


if __name__ == "__main__":
    main()
