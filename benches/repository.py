"""A small git repository with a bug, and the ten commands with which an agent repairs it."""

import subprocess
from pathlib import Path

MODULES = 8

# Each command, and a part of what it must print. None relies on a lasting shell.
SESSION = [
    ("ls", "shapes"),
    ("git status --short --branch", "## main"),
    ("git log --oneline -3", "Add shapes"),
    ("grep -rn 'def area' shapes", "rectangle.py:1:"),
    ("cat shapes/rectangle.py", "width + height"),
    ("sed -i 's/width + height/width * height/' shapes/rectangle.py", ""),
    ("git diff", "+    return width * height"),
    ("find . -name '*.py' -not -path './.git/*' | wc -l", str(MODULES + 1)),
    ("git commit -qam 'Multiply the sides'", ""),
    ("git show --stat --oneline", "1 file changed"),
]


def make(folder: Path) -> Path:
    def git(*args: str) -> None:
        subprocess.run(["/usr/bin/git", *args], cwd=folder, env={}, check=True)

    (folder / "shapes").mkdir(parents=True)
    (folder / "README.md").write_text("Areas of shapes.\n")
    (folder / "shapes/rectangle.py").write_text(
        "def area(width, height):\n    return width + height\n"
    )
    for sides in range(3, 3 + MODULES):
        source = f"def perimeter(side):\n    return {sides} * side\n"
        (folder / f"shapes/polygon_{sides}.py").write_text(source)
    git("init", "--quiet", "--initial-branch=main", "--template=")
    git("config", "user.name", "benchmark")
    git("config", "user.email", "benchmark@localhost")
    git("add", ".")
    git("commit", "--quiet", "--message=Add shapes")
    git("repack", "-adqn")
    return folder
