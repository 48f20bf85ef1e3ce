"""A program written against the Python API. Its argument is a project whose pipeline is `tr a-z A-Z`."""

import concurrent.futures
import contextlib
import io
import pathlib
import signal
import sys

before = list(sys.path), signal.getsignal(signal.SIGTERM)
import octomind  # noqa: E402

assert {"OctomindError", "__version__", "main", "prepare"} <= set(octomind.__all__)
root = pathlib.Path(sys.argv[1])
with concurrent.futures.ThreadPoolExecutor() as pool:
    assert list(pool.map(lambda task: octomind.prepare(task, cwd=root), "abcd")) == list("ABCD")
try:
    octomind.prepare("a", role="nobody", config=root / "octomind.toml")
except octomind.OctomindError as error:
    print(error.exit_code)
with contextlib.redirect_stdout(io.StringIO()) as out:
    code = octomind.main(["context", "-q", "--config", str(root / "octomind.toml"), "a task"])
print(code, out.getvalue())
assert before == (sys.path, signal.getsignal(signal.SIGTERM))
