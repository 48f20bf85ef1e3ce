"""How often `hook` adds context: for the prompts in prompts.jsonl, and for files of benchmark tasks."""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from multiprocessing import Pool
from pathlib import Path

import tasks
from measure import OCTOMIND, Job, clean_env


def gets_context(group, prompt, tree):
    with tempfile.TemporaryDirectory() as home:
        event = json.dumps({"prompt": prompt}).encode()
        return group, prompt, bool(Job([*OCTOMIND, "hook"], tree, clean_env(home), event).run().stdout)


def labelled_prompts(clones, trees):
    """Each runs in the newest commit of its projects."""
    for row in tasks.load(Path(__file__).with_name("prompts.jsonl")):
        group = f"{row['set']}, {'follow-ups' if row['follow_up'] else 'new tasks'}"
        for project in row["projects"]:
            newest = tasks.git(tasks.find(clones, project), "rev-parse", "HEAD").strip()
            yield group, row["prompt"], tasks.check_out({"repo": project, "commit": newest}, clones, trees)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", help="a folder with click, express and gin, and each task's clone")
    parser.add_argument("tasks", nargs="*", type=Path)
    parser.add_argument("--trees", help="keep the checkouts in this folder, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Pool() as pool:
        trees = options.trees or scratch
        cases = list(labelled_prompts(options.clones, trees))
        for path in options.tasks:
            for task in tasks.load(path):
                cases.append((path.stem, task["task"], tasks.check_out(task, options.clones, trees)))
        results = defaultdict(list)
        for group, prompt, is_served in pool.starmap(gets_context, cases, 1):
            results[group].append(is_served)
            if is_served == group.endswith("follow-ups"):
                print(f"wrong in {group}: {prompt[:100]!r}", file=sys.stderr)
    for group, served in results.items():
        print(f"{group:24}{sum(served):5} of {len(served):4} get context: {100 * sum(served) / len(served):5.1f}%")


if __name__ == "__main__":
    main()
