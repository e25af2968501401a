"""Runs other people's tools from their own environments, in a network with nothing in it."""

import sys

from harness import ROOT
from harness.images import CACHE
from harness.processes import Cli

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_CUT_OFF = "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


def _announce_entry_points(folder):
    """Those that installing the wheel would give, as the tests import the client in place."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    info = folder / "rollfarm-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: rollfarm\nVersion: 0\n")
    lines = (
        line
        for group, points in groups.items()
        for line in [f"[{group}]", *(f"{name} = {value}" for name, value in points.items())]
    )
    (info / "entry_points.txt").write_text("\n".join(lines))


class Tool(Cli):
    """`tool("harbor", "run")` runs a program of the environment `venv`, in `cwd`.

    It reaches a private farm, or one on a Unix socket.
    """

    def __init__(self, venv, cwd, **env):
        super().__init__("unshare", cwd)
        _announce_entry_points(cwd)
        self.venv = venv
        self.env = {
            "PYTHONPATH": f"{ROOT}/python-client:{cwd}",
            "PYTHONDONTWRITEBYTECODE": None,
            "PYTHONPYCACHEPREFIX": CACHE / "pycache",
            "ROLLFARM_FARM_RUNTIME": "local",
            "ROLLFARM_WORKER_RUNTIMES": '["local"]',
            "HOME": cwd,
            **env,
        }

    def start(self, program, *args, env=None, **options):
        command = *_CUT_OFF, self.venv / "bin" / program, *args
        return super().start(*command, env={**self.env, **(env or {})}, **options)

    def output(self, *args, **options):
        done = self(*args, timeout=None, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, source, **options):
        script = self.cwd / f"script_{len(self.started)}.py"
        script.write_text(source)
        return self.output("python", script, **options)
