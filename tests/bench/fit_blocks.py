"""Fit BLOCK_WEIGHTS: a softmax over the blocks of the file that each fix changed. Needs numpy.

usage: fit_blocks.py CLONES TREES TASKS...
"""

import sys
from multiprocessing import Pool

import numpy as np

import tasks
from fit import octomind, project_at

NAMES = list(octomind.BLOCK_WEIGHTS)
RIDGE = 0.3


def observe(task, tree):
    """Each block's features, and whether it holds a line of the fix."""
    project, query, path = project_at(tree), octomind.Query(task["task"]), task["file"]
    text = project.text(path)
    sheet = octomind.Sheet(path, text, query, is_lean=False)
    outline = sheet.outline
    features = octomind.match_features(outline, query, octomind.rank(project, query).rare) | octomind.own_features(
        sheet
    )
    rows = [[features[name].get(at, 0) for name in NAMES] for at in range(len(outline.blocks))]
    fixed = [any(block.start < line <= block.end for line in task["lines"]) for block in outline.blocks]
    return np.array(rows, float), np.array(fixed)


def fit(samples):
    """Newton's method on the chance of hitting any block of the fix."""
    weights = np.zeros(len(NAMES))
    for _ in range(20):
        slope, curve = 2 * RIDGE * weights, 2 * RIDGE * np.eye(len(NAMES))
        for rows, fixed in samples:
            chances = np.array(octomind.softmax(list(rows @ weights)))
            centred = rows - chances @ rows
            slope -= chances * fixed / (chances @ fixed) @ centred
            curve += centred.T @ (centred * chances[:, None])
        weights -= 0.8 * np.linalg.solve(curve, slope)
    return weights


def main(clones, trees, *sets):
    every = [task for path in sets for task in tasks.load(path) if task.get("lines")]
    with Pool() as pool:
        samples = pool.starmap(observe, [(task, tasks.check_out(task, clones, trees)) for task in every], 1)
    for name, weight in zip(NAMES, fit([sample for sample in samples if sample[1].any()])):
        print(f'"{name}": {weight:.1f},')


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[3:] else sys.exit(__doc__)
