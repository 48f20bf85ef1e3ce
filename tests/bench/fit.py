"""Fit the ranking's weights, and score them on repositories that the fit has not seen.

The model is a softmax over each task's shortlist. Needs numpy. Run it without a config of your own.
"""

import argparse
import sys
from multiprocessing import Pool

import numpy as np

import tasks
from measure import ROOT

sys.path.append(str(ROOT))
import octomind  # noqa: E402

RULED = (
    *octomind.KINDS,
    "kind asked for",
    "said outright",
    "under test",
    "in the diff",
    "calls a change",
    "near the user",
)
FITTED = [name for name in octomind.WEIGHTS if name not in RULED]
RIDGE = 0.15


def project_at(tree):
    config = octomind.read_config(str(tree), discover=False).config
    return octomind.Project(config, octomind.Scope(lambda *_, **__: None))


def observe(task, tree):
    """For each shortlisted file, the fitted signals and the sum of the others; and the right row."""
    ranking = octomind.rank(project_at(tree), octomind.Query(task["task"]))
    shortlist = list(ranking.readings)
    if task["file"] not in shortlist:
        return None
    columns = {name: [values.get(path, 0) for path in shortlist] for name, values in ranking.signals.items()}
    ruled = sum(octomind.WEIGHTS[name] * np.array(column) for name, column in columns.items() if name not in FITTED)
    return np.array([columns[name] for name in FITTED]).T, ruled, shortlist.index(task["file"])


def fit(samples, names=FITTED):
    """Newton's method on the log-likelihood. Signals that are not in `names` stay at 0."""
    weights, used = np.zeros(len(FITTED)), np.isin(FITTED, names)
    for _ in range(25):
        slope, curve = 2 * RIDGE * weights, 2 * RIDGE * np.eye(len(FITTED))
        for signals, ruled, right in filter(None, samples):
            chances = np.exp(signals @ weights + ruled)
            chances /= chances.sum()
            centred = (signals - chances @ signals) * used
            slope -= centred[right]
            curve += centred.T @ (centred * chances[:, None])
        weights -= 0.4 * np.linalg.solve(curve, slope)
    return weights


def rank(sample, weights):
    if not sample:
        return np.inf
    scores = sample[0] @ weights + sample[1]
    return 1 + (scores > scores[sample[2]]).sum()


def left_out(samples, origins, names):
    """Each task's rank under weights that were fitted without its repository."""
    weights = {own: fit([s for s, origin in zip(samples, origins) if origin != own], names) for own in set(origins)}
    return np.array([rank(sample, weights[origin]) for sample, origin in zip(samples, origins)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones")
    parser.add_argument("trees", help="a folder for the checkouts")
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--without", choices=FITTED, action="append", default=[], help="to see what a signal adds")
    options = parser.parse_args()
    sets, every = zip(*((path, task) for path in options.tasks for task in tasks.load(path)))
    with Pool() as pool:
        samples = pool.starmap(
            observe, [(task, tasks.check_out(task, options.clones, options.trees)) for task in every], 1
        )
    names = [name for name in FITTED if name not in options.without]
    for name, weight in zip(FITTED, fit(samples, names)):
        print(f'"{name}": {weight:.1f},')
    ranks = left_out(samples, list(map(tasks.origin, every)), names)
    for path in options.tasks:
        own = ranks[np.array(sets) == path]
        print(f"{path}, left out: Acc@1/3/5", " / ".join(f"{100 * (own <= k).mean():.1f}" for k in (1, 3, 5)))


if __name__ == "__main__":
    main()
