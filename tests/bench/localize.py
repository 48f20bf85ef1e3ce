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
from typing import NamedTuple, Optional

import tasks
from measure import OCTOMIND, ROOT, Job, clean_env

sys.path.append(str(ROOT))
from octomind import definitions_in  # noqa: E402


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


def shown_numbers(added, path):
    """The lines of a file that the output shows, or folds as part of a docstring."""
    excerpt = re.split(r"\n--- |\nLeads:|\n=== ", added.partition(f"--- {path} (")[2])[0]
    numbers = set(map(int, re.findall(r"(?m)^(\d+):", excerpt)))
    for start, end in re.findall(r"(?m)^\[lines (\d+)-(\d+):", excerpt):
        numbers.update(range(int(start), int(end) + 1))
    return numbers


def needed_numbers(task, text):
    """The changed lines that are not blank, and all the lines of the innermost function around each."""
    lines = text.split("\n")
    functions = [found for found in definitions_in(task["file"], text) if found.is_function]
    needed = set()
    for number in task["lines"]:
        around = [range(found.start + 1, found.end + 1) for found in functions if found.start < number <= found.end]
        needed.update(around[-1] if around else [number])
    return {number for number in needed if 0 < number <= len(lines) and lines[number - 1].strip()}


class Score(NamedTuple):
    rank: float  # of the right file
    tokens: float
    seconds: float
    # These are None if no line of the fix can tell.
    shown: Optional[bool] = None
    reached: Optional[bool] = None
    whole: Optional[bool] = None


def judge(task, tree, added, seconds):
    paths = added.partition("\n\n")[0].split("\n")[2:]
    rank = paths.index(task["file"]) + 1 if task["file"] in paths else math.inf
    tokens = len(added.partition("\n=== Project ===\n")[0]) / 4
    text = (tree / task["file"]).read_text("utf-8", "replace")
    lines = text.split("\n")
    changed = [lines[number - 1].strip() for number in task.get("lines", ()) if 0 < number <= len(lines)]
    telling = [line for line in changed if len(line) >= 12]  # a brace alone is in any excerpt
    if not telling:
        return Score(rank, tokens, seconds)
    shown = task["file"] in added and any(line in added for line in telling)
    leads = [range(int(a), int(b) + 1) for a, b in re.findall(rf"(?m)^{re.escape(task['file'])}:(\d+)-(\d+)  ", added)]
    reached = shown or any(len(lead) <= 120 and number in lead for lead in leads for number in task["lines"])
    whole = needed_numbers(task, text) <= shown_numbers(added, task["file"])
    return Score(rank, tokens, seconds, shown, reached, whole)


def score(method, task, tree):
    start = time.perf_counter()
    added = METHODS[method](task["task"], tree)
    return judge(task, tree, added, time.perf_counter() - start)


def report(label, scores):
    scored = [one for one in scores if one.shown is not None]
    cells = [100 * statistics.mean(one.rank <= k for one in scores) for k in (1, 3, 5)]
    cells += [100 * sum(getattr(one, name) for one in scored) / max(1, len(scored)) for name in Score._fields[3:]]
    shares = "".join(f"{cell:8.1f}" for cell in cells)
    tokens = statistics.mean(one.tokens for one in scores)
    seconds = statistics.median(one.seconds for one in scores)
    print(f"{label:24}{len(scores):6}{len(scored):7}{shares}{tokens:8.0f}{seconds:10.2f}", flush=True)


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
        print(f"{'':24} tasks scored   Acc@1   Acc@3   Acc@5   shown reached   whole  tokens  median s")
        for method in options.method or METHODS:
            results = pool.starmap(functools.partial(score, method), cases, 1)
            report(method, results)
            if options.details:
                details([task for task, _ in cases], results)


def details(all_tasks, results):
    for name in sorted(set(map(tasks.origin, all_tasks))):
        report(f"  {name}", [result for task, result in zip(all_tasks, results) if tasks.origin(task) == name])
    for task, result in zip(all_tasks, results):
        if result.rank > 5 or result.shown is False:
            print(f"miss: {task['id']} rank {result.rank}, shown {result.shown}: {task['file']}", file=sys.stderr)


if __name__ == "__main__":
    main()
