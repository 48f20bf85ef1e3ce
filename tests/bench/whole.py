"""What a whole task costs with a model, and whether the model solves it.

A task is a real fix. The model gets the commit's message and the tree from before it. The fix's own test file, which
the model never sees, then decides.

The counts are the provider's. `sent` is the input of all calls, and `cached` is the part of it that was read from the
cache. `billed` is the price in plain input tokens, at the ratios of Anthropic's price list:

    billed = 0.1 * cached + 1.25 * (sent - cached) + 5 * output

The model has a shell. No branch, tag or reflog leads it to the fix, but it could dig for the clone.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from shlex import quote
from statistics import mean
from typing import NamedTuple

import red_tests
import tasks
from measure import ROOT, clean_env

CACHE_READ, CACHE_WRITE, OUTPUT = 0.1, 1.25, 5
COLUMNS = ("solved", "calls", "sent", "cached", "output", "billed")
TRAILER = re.compile(r"(?im)^(([\w-]+-(by|id|url)|cc):.*|\(cherry picked from .*|-{5,})$")
NO_PIPELINE = '[[roles]]\nname = "developer"\npipeline = ""\n'
PROVIDER_SUFFIXES = ("API_KEY", "AUTH_TOKEN", "API_URL", "BASE_URL", "HOST")
NETWORK_VARIABLES = ("https_proxy", "http_proxy", "no_proxy", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "SSL_CERT_FILE")
FAIR_EXITS = (0, 4, 5)  # any other is the fault of the setup or the provider, not the model's


class Workplace(NamedTuple):
    clone: Path
    tree: Path
    home: Path


class Verdict(NamedTuple):
    passed: bool
    output: str


@contextmanager
def workplace(task, clones, seconds):
    """A throwaway home, and the tree from before the fix."""
    with tempfile.TemporaryDirectory() as folder:
        tree = tasks.check_out(task, clones, folder).rename(Path(folder, "project"))
        place = Workplace(tasks.find(clones, task["repo"]), tree, Path(folder, "home"))
        place.home.mkdir()
        forget_later_commits(tree)
        setup = run_shell(task.get("setup", ""), place, seconds)
        if not setup.passed:
            sys.exit(f"{task['id']}: the setup failed:\n{setup.output}")
        yield place


def forget_later_commits(tree):
    tasks.git(tree, "remote", "remove", "origin")
    deletions = tasks.git(tree, "for-each-ref", "--format=delete %(refname)")
    subprocess.run(["git", "update-ref", "--no-deref", "--stdin"], cwd=tree, input=deletions.encode(), check=True)
    shutil.rmtree(tree / ".git/logs", ignore_errors=True)
    tasks.git(tree, "checkout", "-q", "-b", "main")


def run_shell(command, place, seconds):
    """Run a command in the tree, and end all that it started: a wrong fix may well loop for ever."""
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        env = clean_env(place.home)
        process = subprocess.Popen(command, shell=True, cwd=place.tree, env=env, start_new_session=True, **streams)
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.write(log.fileno(), b"\n(timed out)")
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return Verdict(process.wait() == 0, log.read().decode(errors="replace"))


def copy_from_fix(task, place, path):
    content = subprocess.check_output(["git", "show", f"{task['fix']}:{path}"], cwd=place.clone)
    target = place.tree / path
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)


def judge(task, place, seconds):
    copy_from_fix(task, place, task["test"])
    return run_shell(task["command"], place, seconds)


def without_trailers(message):
    kept = TRAILER.sub("", message.replace("\r\n", "\n"))
    return re.sub(r"\n{3,}", "\n\n", kept).strip()


def candidates(clone, options):
    found = list(red_tests.fixes(clone, options.depth))
    for commit, source, test in random.Random(0).sample(found, len(found)):
        if tasks.git(clone, "ls-tree", commit, "--", test):  # the fix may have deleted it
            yield {
                "id": f"{clone.name}@{commit[:10]}",
                "task": without_trailers(tasks.git(clone, "log", "-1", "--format=%B", commit)),
                "repo": clone.name,
                "commit": tasks.git(clone, "rev-parse", commit + "~").strip(),
                "fix": commit,
                "file": source,
                "test": test,
                "command": options.command.replace("{}", quote(test)),
                "setup": options.setup,
            }


def passes(task, clones, seconds, fixed):
    # A tree for each run, lest the second use what the first compiled.
    with workplace(task, clones, seconds) as place:
        if fixed:
            copy_from_fix(task, place, task["file"])
        return judge(task, place, seconds).passed


def why_unfit(task, clones, seconds):
    if not passes(task, clones, seconds, fixed=True):
        return "its test fails even with the fix"
    if passes(task, clones, seconds, fixed=False):
        return "its test passes without the fix"
    return ""


def fit_tasks(clone, options):
    subjects = set()
    for task in candidates(clone, options):
        subject = re.sub(r" *\(#\d+\)", "", task["task"].partition("\n")[0])
        fault = "it repeats another" if subject in subjects else why_unfit(task, clone.parent, options.timeout)
        if fault:
            print(f"{task['id']} is left out: {fault}", file=sys.stderr)
        else:
            subjects.add(subject)
            yield task


def draw(options):
    clone = Path(os.path.abspath(options.clone))
    for _, task in zip(range(options.count), fit_tasks(clone, options)):
        print(json.dumps(task), flush=True)


def provider_env(model):
    provider = model.partition(":")[0].upper().replace("-", "_")
    names = [*NETWORK_VARIABLES, *(f"{provider}_{suffix}" for suffix in PROVIDER_SUFFIXES)]
    if provider == "GOOGLE":
        names.append("GEMINI_API_KEY")
    return {name: os.environ[name] for name in names if name in os.environ}


def config_flags(place, no_context):
    if not no_context:
        return ["--no-config"]
    config = place.home / "no-pipeline.toml"
    config.write_text(NO_PIPELINE)
    return ["--config", config]


def run_product(task, place, options):
    words, text = ["run"], task["task"]
    if options.failing:
        words, text = (
            (["run"], f"make `{task['command']}` pass") if options.no_context else (["fix", task["command"]], "")
        )
    command = [sys.executable, options.product.absolute(), *words, "-m", options.model, "--format", "jsonl"]
    command += ["--allow", "edit,shell", *config_flags(place, options.no_context)]
    env = clean_env(place.home, **provider_env(options.model))
    return subprocess.run(command, cwd=place.tree, env=env, input=text.encode(), capture_output=True)


def cost(events):
    calls = [event for event in events if event["type"] == "usage"]
    sent = sum(call["input_tokens"] for call in calls)
    cached = sum(call["cached_tokens"] for call in calls)
    output = sum(call["output_tokens"] for call in calls)
    billed = CACHE_READ * cached + CACHE_WRITE * (sent - cached) + OUTPUT * output
    return {"calls": len(calls), "sent": sent, "cached": cached, "output": output, "billed": round(billed)}


def conversation(home):
    """Titles and texts from the saved session, which unlike the events holds all that the model was sent."""
    for session in home.glob(".local/state/octomind/*/*.jsonl"):
        for record in tasks.load(session):
            if record["type"] == "start":
                yield "system", record["system"]
            elif record["type"] == "message":
                calls = [f"-> {call['name']} {call['arguments']}" for call in record.get("calls", ())]
                yield record["role"], "\n".join([record["text"], *calls])


def write_transcript(path, sections):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "\n".join(f"######## {title}\n{body.strip()}\n" for title, body in sections)
    path.write_text(text, encoding="utf-8", errors="replace")


def attempt(task, options):
    with workplace(task, options.clones, options.timeout) as place:
        if options.failing:
            copy_from_fix(task, place, task["test"])
            tasks.git(place.tree, "add", task["test"])
            tasks.git(place.tree, "commit", "-qm", "Add a test")
        done = run_product(task, place, options)
        log = done.stderr.decode(errors="replace")
        changes = tasks.git(place.tree, "status", "--short") + tasks.git(place.tree, "diff", task["commit"])
        verdict = judge(task, place, options.timeout)
        events = map(json.loads, done.stdout.splitlines())
        result = {"id": task["id"], "solved": int(verdict.passed), **cost(events), "exit": done.returncode}
        if options.transcripts:
            ending = {"stderr": log, "changes": changes, "the fix's test": verdict.output, "result": json.dumps(result)}
            write_transcript(options.transcripts / f"{task['id']}.txt", [*conversation(place.home), *ending.items()])
    if done.returncode not in FAIR_EXITS:
        print(f"{task['id']}: the run failed:\n{log}", file=sys.stderr)
    return result


def print_row(name, cells):
    print(f"{name:24}", *(f"{cell:>9}" for cell in cells), flush=True)


def chosen_tasks(path, only):
    loaded = tasks.load(path)
    unknown = set(only) - {task["id"] for task in loaded}
    if unknown or not loaded:
        sys.exit(f"{path} has no task {' or '.join(sorted(unknown))}".strip())
    return [task for task in loaded if not only or task["id"] in only]


def run(options):
    chosen = chosen_tasks(options.tasks, options.only)
    print_row("task", [*COLUMNS, "exit"])
    results = []
    with ThreadPoolExecutor(options.jobs) as pool:
        for result in pool.map(lambda task: attempt(task, options), chosen):
            print_row(result["id"], [result[column] for column in (*COLUMNS, "exit")])
            results.append(result)
    solved, calls, *tokens = (mean(result[column] for result in results) for column in COLUMNS)
    print_row("mean", [f"{solved:.2f}", f"{calls:.1f}", *map(round, tokens)])
    if any(result["exit"] not in FAIR_EXITS for result in results):
        sys.exit("Some runs failed through no fault of the model, so the means are not its own.")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True, metavar="{draw,run}")

    drawing = commands.add_parser("draw", help="print tasks whose test passes with the fix and fails without it")
    drawing.set_defaults(action=draw)
    drawing.add_argument("clone", type=Path)
    drawing.add_argument("command", help="runs one test file, whose path is {}")
    drawing.add_argument("--count", type=int, default=10)
    drawing.add_argument("--depth", type=int, default=1000, help="how many commits to look through")
    drawing.add_argument("--setup", default="", help="a command that readies each fresh tree, such as `npm ci`")

    running = commands.add_parser("run", help="give each task to a model, and print what it solved and cost")
    running.set_defaults(action=run)
    running.add_argument("tasks", type=Path)
    running.add_argument("clones", type=Path, help="the folder that holds the clones, which are only read")
    running.add_argument("-m", "--model", required=True, metavar="PROVIDER:MODEL")
    running.add_argument("--product", type=Path, default=ROOT / "octomind.py", help="another octomind.py")
    running.add_argument("--no-context", action="store_true", help="the same loop and prompt with no pipeline")
    running.add_argument("--failing", action="store_true", help="the job is to make the fix's own test pass")
    running.add_argument("--transcripts", type=Path, metavar="DIR", help="write each task's transcript there")
    running.add_argument("--only", action="append", default=[], metavar="ID", help="just this task; may be repeated")
    running.add_argument("--jobs", type=int, default=1, help="how many tasks run at once")

    for command in drawing, running:
        command.add_argument("--timeout", type=float, default=300, help="seconds for a test or a setup")
    return parser.parse_args()


if __name__ == "__main__":
    chosen_options = parse_options()
    chosen_options.action(chosen_options)
