"""Both errors of the masking, and how its time grows.

usage: masking.py TREE...    (the lines that it masks in them go to stderr)
"""

import sys
import timeit
from pathlib import Path

import tasks
from measure import ROOT

sys.path += [str(ROOT), str(ROOT / "tests")]
import octomind  # noqa: E402
from support import credentials  # noqa: E402

EACH = 1000
mask = octomind.Masker().mask


def as_read(name, text):
    masker = octomind.Masker()
    masker.learn_passwords(name, text)
    return masker.mask(text)


def texts(trees):
    for tree in trees:
        for name in tasks.git(tree, "ls-files", "-z").split("\0"):
            path = Path(tree, name)
            if path.is_file() and not octomind.is_secret_file(name) and b"\0" not in (data := path.read_bytes())[:8000]:
                yield path, name, data.decode(errors="replace")


def main(trees):
    found = {kind: sum(credentials.is_masked(mask, kind, n) for n in range(EACH)) for kind in credentials.KINDS}
    worst = ", ".join(f"{kind} {100 * found[kind] / EACH:.1f}%" for kind in sorted(found, key=found.get)[:3])
    print(f"{100 * sum(found.values()) / EACH / len(found):.1f}% of {len(found)} kinds are masked; least: {worst}")
    lines, masked, sample = 0, 0, []
    for path, name, text in texts(trees):
        lines += text.count("\n")
        sample.append(text if len(sample) < 9000 else "")
        for old, new in zip(text.split("\n"), as_read(name, text).split("\n")):
            if octomind.MASK in new:
                masked += 1
                print(f"{path}: {old[max(0, new.index(octomind.MASK) - 40) :][:110].strip()}", file=sys.stderr)
    print(f"{masked} of {lines:,} lines are masked: {masked / lines * 100_000:.2f} in 100,000")
    text = "".join(sample) * (1 + (32 << 20) // sum(map(len, sample)))
    small, large = (timeit.timeit(lambda size=size: mask(text[: size << 20]), number=1) for size in (4, 32))
    print(f"32 MiB take {large:.1f}s, {large / small:.1f}x the time of 4 MiB")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
