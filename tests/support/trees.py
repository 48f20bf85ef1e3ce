"""A project's whole tree as a value, and random changes to it."""

import os

NAMES = ["a.py", "b c.txt", "src/é.py", "src/deep/d", "new/e.bin", "link"]
CONTENTS = [b"", b"one\n", b"two\n", b"no end", b"crlf\r\nlines\r\n", b"\0\xff\n"]
REVERT = "fix", "--allow", "edit,shell", "--revert-on-fail"


def tree(root):
    files = (path for path in root.rglob("*") if ".git" not in path.parts and not path.is_dir())
    return {str(path.relative_to(root)): state_of(path) for path in files}


def state_of(path):
    return os.readlink(path) if path.is_symlink() else path.read_bytes(), path.lstat().st_mode


def random_command(chance, names):
    """A command that writes, deletes, renames, links or changes the mode of one of these files."""
    path, other = (f"'{name}'" for name in chance.sample(names, 2))
    data = "".join(f"\\{byte:03o}" for byte in chance.choice(CONTENTS))
    write = f"test -L {path} && rm {path}; printf '{data}' > {path}"
    others = [f"rm {path}", f"mv -T {path} {other}", f"chmod +x {path}", f"ln -sfT no {path}"]
    action = chance.choice([write, write, *others])
    return f'mkdir -p "$(dirname {path})" "$(dirname {other})"; {action}; true'
