"""How often `context` finds the file that a real fix changed, and shows the changed lines."""

import argparse
import functools
import math
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from multiprocessing import Pool

import tasks
from measure import OCTOMIND, ROOT, Job, clean_env


@functools.cache
def terms(identifier):
    """Its parts without their endings, and the whole of it if it has several."""
    parts = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", identifier)
    stems = [re.sub(r"(?<=...)(ing|ed|es?|(?<!s)s)$", "", part.lower()) for part in parts]
    return [*stems, identifier.lower()] if len(stems) > 1 else stems


def count_terms(text):
    counts = Counter()
    for identifier, n in Counter(re.findall(r"\w+", text)).items():
        for term in terms(identifier):
            counts[term] += n
    return counts


def plain_bm25(task, tree):
    """The baseline: BM25 on each source file's path and text."""
    paths = [path for path in tasks.git(tree, "ls-files", "-z").split("\0") if tasks.is_source(path)]
    files = {
        path: count_terms(path + "\n" + (tree / path).read_text("utf-8", "replace"))
        for path in paths
        if (tree / path).is_file()
    }
    lengths = {path: sum(counts.values()) for path, counts in files.items()}
    usual, scores = statistics.mean(lengths.values()), Counter()
    for term, repeats in count_terms(task).items():
        holders = {path: counts[term] for path, counts in files.items() if term in counts}
        rarity = math.log(1 + (len(files) - len(holders) + 0.5) / (len(holders) + 0.5))
        for path, n in holders.items():
            scores[path] += repeats * rarity * n / (n + 1.2 * (0.25 + 0.75 * lengths[path] / usual))
    return "\n=== Detected Files ===\n" + "\n".join(path for path, _ in scores.most_common(10))


def program(command, task, tree):
    with tempfile.TemporaryDirectory() as home:
        output = Job(command, tree, clean_env(home), task.encode()).run().stdout.decode(errors="replace")
    return output[output.rindex("\n=== Detected Files ===\n") :]


METHODS = {
    "octomind.py": functools.partial(program, [*OCTOMIND, "context", "--no-config"]),
    "the brief": functools.partial(program, [*OCTOMIND, "context", "--no-config", "--brief"]),
    "plain BM25": plain_bm25,
    "detect-files.sh": functools.partial(program, [ROOT / "scripts/detect-files.sh"]),
}


def score(method, task, tree):
    """The right file's rank; whether the fix is shown, and reached, or None if no line can tell; tokens; seconds."""
    start = time.perf_counter()
    added = METHODS[method](task["task"], tree)
    seconds = time.perf_counter() - start
    paths = added.partition("\n\n")[0].split("\n")[2:]
    rank = paths.index(task["file"]) + 1 if task["file"] in paths else math.inf
    lines = (tree / task["file"]).read_text("utf-8", "replace").split("\n")
    changed = [lines[number - 1].strip() for number in task.get("lines", ()) if 0 < number <= len(lines)]
    telling = [line for line in changed if len(line) >= 12]  # a brace alone is in any excerpt
    shown = task["file"] in added and any(line in added for line in telling)
    leads = [range(int(a), int(b) + 1) for a, b in re.findall(rf"(?m)^{re.escape(task['file'])}:(\d+)-(\d+)  ", added)]
    reached = shown or any(len(lead) <= 120 and number in lead for lead in leads for number in task.get("lines", ()))
    tokens = len(added.partition("\n=== Project ===\n")[0]) / 4
    return rank, *((shown, reached) if telling else (None, None)), tokens, seconds


def report(label, results):
    ranks, shown, reached, tokens, seconds = zip(*results)
    shown = [value for value in shown if value is not None]
    shares = "".join(f"{100 * statistics.mean(rank <= k for rank in ranks):8.1f}" for k in (1, 3, 5))
    fixes = f"{100 * sum(shown) / max(1, len(shown)):.1f} of {len(shown)}"
    more = f"{100 * reached.count(True) / max(1, len(shown)):9.1f}{statistics.mean(tokens):8.0f}"
    print(f"{label:24}{len(ranks):6}{shares}{fixes:>14}{more}{statistics.median(seconds):10.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", help="a JSON Lines file, such as tasks.py writes")
    parser.add_argument("clones", help="a folder with each task's clone or source archive")
    parser.add_argument("--trees", help="keep the checkouts in this folder, for the next run")
    parser.add_argument("--method", choices=METHODS, action="append", help="default: all")
    parser.add_argument("--details", action="store_true", help="each repository's figures, and the misses")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Pool() as pool:
        cases = [
            (task, tasks.check_out(task, options.clones, options.trees or scratch))
            for task in tasks.load(options.tasks)
        ]
        print(f"{'':24} tasks   Acc@1   Acc@3   Acc@5     fix shown  reached  tokens  median s")
        for method in options.method or METHODS:
            results = pool.starmap(functools.partial(score, method), cases, 1)
            report(method, results)
            if options.details:
                details([task for task, _ in cases], results)


def details(all_tasks, results):
    for name in sorted(set(map(tasks.origin, all_tasks))):
        report(f"  {name}", [result for task, result in zip(all_tasks, results) if tasks.origin(task) == name])
    for task, (rank, shown, *_) in zip(all_tasks, results):
        if rank > 5 or shown is False:
            print(f"miss: {task['id']} rank {rank}, shown {shown}: {task['file']}", file=sys.stderr)


if __name__ == "__main__":
    main()
