"""An emulated server with Debian's kernel, systemd, Docker, cgroup v2 and AppArmor, and no network.

It sees the checkout, read-only, at the same path. It has `rollfarm` on its PATH, and a `python`
with the packages of ours. What it writes is gone when it is closed.
"""

import codecs
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from harness import ROOT
from harness.disk import debian_disk

BOOT_SECONDS = 1800
BINARY = "/usr/local/bin/rollfarm"
PATH = "/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The machine's own Python loads our compiled packages.
PYTHON = 3, 11
PACKAGES = "/opt/venv/lib/python3.11/site-packages"
# Five-level paging, and `rep movsb` in place of a loop, are slow to emulate.
CPU = "max,la57=off,erms=off,fsrm=off"
# One core, whose clock counts 4 ns for each instruction. Seen from inside, the machine is then
# equally slow however busy the host is.
CLOCK = "shift=2"
KERNEL_OPTIONS = (
    "root=/dev/vda rw rootfstype=ext4 console=ttyS0 quiet panic=-1 mitigations=off "
    "no_timer_check tsc=reliable nowatchdog cryptomgr.notests systemd.show_status=false"
)


class Machine:
    """Boots at once. Use it with `contextlib.closing`.

    One that runs `nested` machines has the host's clock, since its KVM stalls on the counted one.
    """

    def __init__(self, binary, *, memory="6G", nested=False):
        assert sys.version_info[:2] == PYTHON, f"the machine needs a .venv of Python {PYTHON}"
        assert shutil.which("qemu-system-x86_64"), "QEMU is missing; install qemu-system-x86"
        disk = debian_disk()
        self._scratch = tempfile.TemporaryDirectory(prefix="rollfarm-machine-", dir="/var/tmp")
        self._console = Path(self._scratch.name, "console")
        self._inbox = Path(self._scratch.name, "inbox")
        self._inbox.mkdir()
        shares = [
            (ROOT, ROOT, "none"),
            (self._inbox, "/run/inbox", "none"),
            (sysconfig.get_path("purelib"), PACKAGES, "loose"),
        ]
        self._shell, theirs = socket.socketpair()
        with theirs, open(self._console, "wb") as console:
            self._qemu = subprocess.Popen(
                qemu(disk, memory, [source for source, _, _ in shares], theirs.fileno())
                + ([] if nested else ["-icount", CLOCK]),
                env={"PATH": PATH, "TMPDIR": self._scratch.name},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        try:
            self._read_until("ready", BOOT_SECONDS, echo=False)
            for number, (_, target, cache) in enumerate(shares):
                options = f"ro,trans=virtio,msize=512000,cache={cache}"
                self.check(["mkdir", "-p", target])
                self.check(["mount", "-t", "9p", "-o", options, f"share{number}", target])
            self.put(binary, BINARY)
        except BaseException:
            self.close()
            raise

    def put(self, source, target):
        """Copies a file of the host to the machine's disk, for everyone there to read and run."""
        copy = Path(shutil.copy(source, self._inbox))
        self.check(["install", "-D", f"/run/inbox/{copy.name}", target])
        copy.unlink()

    def run(self, command, *, env=None, user=None, timeout=3600):
        """Runs a list of arguments or a shell script, and prints its output as that comes.

        It runs as root in the checkout, or as `user` in a login session. The result's `stdout`
        holds stderr too.
        """
        arguments = ["sh", "-c", command] if isinstance(command, str) else command
        variables = {"PATH": PATH, "LANG": "C.UTF-8", "ROLLFARM_BINARY": BINARY, **(env or {})}
        settings = [f"{name}={value}" for name, value in variables.items()]
        line = shlex.join(map(str, ["env", *settings, *arguments]))
        if user:
            line = shlex.join(["runuser", "--login", user, "--command", line])
        end = secrets.token_hex(8)
        script = f"(cd {shlex.quote(str(ROOT))} 2>/dev/null; {line}) </dev/null; echo {end}$?\n"
        self._shell.sendall(script.encode())
        output, code = self._read_until(end, timeout, echo=True)
        return subprocess.CompletedProcess(command, int(code), output)

    def check(self, command, **options):
        """The output of a command that must succeed."""
        done = self.run(command, **options)
        assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}"
        return done.stdout

    def _read_until(self, word, timeout, *, echo):
        """What comes before `word`, and the rest of its line."""
        deadline = time.monotonic() + timeout
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text, printed = "", 0
        while True:
            self._shell.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                chunk = self._shell.recv(1 << 16)
            except TimeoutError:
                self._give_up(f"did not finish in {timeout} s")
            if not chunk:
                self._give_up("stopped")
            text += decoder.decode(chunk)
            output, found, rest = text.partition(word)
            if echo:
                # An unfinished line may end with the start of `word`.
                whole = len(output) if found else output.rfind("\n") + 1
                print(output[printed:whole], end="", flush=True)
                printed = whole
            if "\n" in rest:
                return output, rest.partition("\n")[0]

    def _give_up(self, event):
        console = self._console.read_text(errors="replace")
        self.close()
        raise AssertionError(f"the machine {event}; its console ends with:\n{console[-4000:]}")

    def close(self):
        self._qemu.kill()
        self._qemu.wait()
        self._shell.close()
        self._scratch.cleanup()


def qemu(disk, memory, shares, shell):
    def option(path):
        return str(path).replace(",", ",,")

    # With this signal, QEMU ends even if the tests are killed.
    command = [
        *("setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64"),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"),
        *("-machine", "q35", "-accel", "tcg", "-cpu", CPU, "-m", memory),
        *("-kernel", disk / "vmlinuz", "-initrd", disk / "initrd.img", "-append", KERNEL_OPTIONS),
        "-drive",
        f"file={option(disk / 'root.ext4')},format=raw,if=virtio,snapshot=on,cache=unsafe",
        *("-serial", "stdio", "-device", "virtio-rng", "-device", "virtio-serial"),
        *("-chardev", f"socket,id=shell,fd={shell}"),
        *("-device", "virtserialport,chardev=shell,name=commands"),
    ]
    for number, folder in enumerate(shares):
        share = f"mount_tag=share{number},security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={option(folder)},{share}"]
    return command
