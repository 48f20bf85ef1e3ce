"""Print this machine's supported Pythons, one for each minor version, oldest first."""

import os
import subprocess
import sys
from pathlib import Path

PROBE = "import sys; print(sys.version_info[1], sys.executable)"


def find():
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    folders = [*sorted(pyenv.glob("versions/*/bin")), *map(Path, os.get_exec_path())]
    found = {sys.version_info[1]: sys.executable}
    for minor in range(9, 20):
        for program in (folder / f"python3.{minor}" for folder in folders):
            if minor not in found and os.access(program, os.X_OK):
                probe = subprocess.run([program, "-c", PROBE], capture_output=True, text=True)
                if probe.stdout.startswith(f"{minor} "):  # a version manager's shim may lead nowhere
                    found[minor] = probe.stdout.strip().split(" ", 1)[1]
    return dict(sorted(found.items()))


if __name__ == "__main__":
    print(*find().values(), sep="\n")
