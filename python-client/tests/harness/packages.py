"""Builds small packages, each of which installs a `greeting` that prints `hello`."""

import subprocess
import zipfile

DEB_CONTROL = """\
Package: greeting
Version: 1.0
Architecture: all
Maintainer: rollfarm tests <tests@localhost>
Description: prints hello
"""


def deb(folder):
    root = folder / "greeting-root"
    for path, content in {
        "DEBIAN/control": DEB_CONTROL,
        "usr/bin/greeting": "#!/bin/sh\necho hello\n",
    }.items():
        (root / path).parent.mkdir(parents=True)
        (root / path).parent.chmod(0o755)
        (root / path).write_text(content)
    (root / "usr/bin/greeting").chmod(0o755)
    built = folder / "greeting_1.0_all.deb"
    command = ["dpkg-deb", "--root-owner-group", "-Zgzip", "--build", root, built]
    subprocess.run(command, check=True, capture_output=True)
    return built


def wheel(folder):
    info = "greeting-1.0.dist-info"
    files = {
        "greeting.py": "print('hello')\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    built = folder / "greeting-1.0-py3-none-any.whl"
    with zipfile.ZipFile(built, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return built
