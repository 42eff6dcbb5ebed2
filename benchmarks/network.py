"""How closely the network's ten curves split the LIDAR data at their levels, seed by seed."""

import argparse

import numpy as np

from bqr import datasets
from bqr.baselines import QuantileMLP

LEVELS = np.linspace(0.05, 0.95, 10)
TARGET = 0.06


def main() -> None:
    """Print the largest gap between share and τ for each seed, and fail if one is too large."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--folder", help="a folder that holds lidar.dat")
    options = parser.parse_args()
    lidar = datasets.load("lidar", folder=options.folder)
    X, y = lidar[["range"]], lidar["logratio"].to_numpy()

    gaps = []
    print("seed  largest |share below − τ|  final loss")
    for seed in range(options.seeds):
        network = QuantileMLP(LEVELS, random_state=seed).fit(X, y)
        shares = np.mean(y[:, None] < network.predict(X), axis=0)
        gaps.append(np.abs(shares - LEVELS).max())
        print(f"{seed:4}  {gaps[-1]:25.3f}  {network.loss_curve_[-1]:10.4f}")
    print(f"worst {max(gaps):.3f}, median {np.median(gaps):.3f}, target {TARGET}")
    raise SystemExit(int(max(gaps) > TARGET))


if __name__ == "__main__":
    main()
