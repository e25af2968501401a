"""The warm interpreter. It forks into a sandbox for each request, and the fork runs the code.

Every page that a fork writes to is copied, and in Python even reading an object writes to it. So
all that can be is looked up or built once, before the first fork. Runs on Python 3.8 and later.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import atexit
import ctypes
import gc
import os
import resource
import select
import struct
import sys

PR_SET_SECCOMP, PR_CAPBSET_DROP, SECCOMP_MODE_FILTER = 22, 24, 2
CAP_SYS_CHROOT, CAP_SYS_ADMIN, CAPABILITY_VERSION = 18, 21, 0x20080522
CLONE_NEWNS, CLONE_NEWPID, MS_RDONLY = 0x20000, 0x20000000, 1
MAX_ORDERS, MAX_DESCRIPTORS = 120 * 1024, 24

requests_fd, capabilities, sandbox_filter, disk_filter, apart_in, modules, source = sys.argv[1:]
libc = ctypes.PyDLL(None)
setns, unshare, mount, prctl, capset = libc.setns, libc.unshare, libc.mount, libc.prctl, libc.capset
prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong]
filters = [ctypes.create_string_buffer(bytes.fromhex(f)) for f in (sandbox_filter, disk_filter)]
SANDBOX_FILTER, DISK_FILTER = (struct.pack("HP", len(f) // 8, ctypes.addressof(f)) for f in filters)
CAPABILITY_HEADER = struct.pack("Ii", CAPABILITY_VERSION, 0)
CAPABILITIES = struct.pack("6I", int(capabilities), int(capabilities), 0, 0, 0, 0)
MAIN = type(sys)("__warm__")
MAIN.__dict__.update(__builtins__=sys.modules["builtins"], __loader__=globals()["__loader__"])
ENVIRONMENT = {name + b"=" + value for name, value in os.environb.items()}


def must(result: int) -> None:
    if result:
        raise OSError("a system call failed")


def confine(control: int, streams: list[int], namespaces: list[int], doors: list[int]) -> None:
    """Leaves this fork with exactly what a process started by the sandbox's init would have."""
    _signal.set_wakeup_fd(-1)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    os.setsid()
    for door in doors:
        os.write(door, b"0")
    for namespace in namespaces:
        must(setns(namespace, 0))
    if apart_in:
        must(unshare(CLONE_NEWNS))
        os.chroot(apart_in)
        must(mount(b"proc", b"/proc", b"proc", MS_RDONLY, None))
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    ids, limits, polled_disk, cwd, count, *rest = os.read(control, MAX_ORDERS).split(b"\0")
    os.dup2(control, 3)
    os.closerange(4, highest_descriptor + 1)

    if not apart_in:
        score = os.open(b"/proc/self/oom_score_adj", os.O_WRONLY)
        os.write(score, b"1000")
        os.close(score)
    # Python spells "no limit" as -1.
    numbers = [n if n < 2**63 else -1 for n in map(int, limits.split())]
    for at in range(0, len(numbers), 3):
        resource.setrlimit(numbers[at], (numbers[at + 1], numbers[at + 2]))
    if polled_disk:
        must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, DISK_FILTER, 0, 0))
    must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, SANDBOX_FILTER, 0, 0))
    if len(namespaces) > 4 and not doors:
        # Entering a user namespace gave back every capability that could be regained.
        for capability in range(64):
            if not int(capabilities) >> capability & 1:
                prctl(PR_CAPBSET_DROP, capability, None, 0, 0)
    # Last of the walls: until now, no process of the sandbox could trace this one.
    must(capset(CAPABILITY_HEADER, CAPABILITIES))
    if ids:
        uid, gid, *groups = map(int, ids.split())
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
    os.chdir(cwd)

    arguments, environment = rest[: int(count)], set(rest[int(count) :])
    sys.argv[1:] = map(os.fsdecode, arguments)
    for pair in ENVIRONMENT - environment:
        del os.environb[pair.partition(b"=")[0]]
    for pair in environment - ENVIRONMENT:
        name, _, value = pair.partition(b"=")
        os.environb[name] = value
    os.write(3, b"%d" % os.getpid())
    os.close(3)


def run() -> int:
    """Calls `main`, and does the parts of Python's teardown that a program can notice."""
    sys.modules["__main__"] = MAIN
    status = 0
    try:
        MAIN.main()
    except SystemExit as stop:
        if isinstance(stop.code, int):
            status = stop.code & 0xFF
        elif stop.code is not None:
            print(stop.code, file=sys.stderr)
            status = 1
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error, error.__traceback__)
        status = 1
    if "threading" in sys.modules:
        sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    status = flush(sys.stdout, sys.stderr) or status
    # Files that were left open are flushed as they are collected.
    getattr(sys.modules.get("__main__"), "__dict__", {}).clear()
    MAIN.__dict__.clear()
    gc.collect()
    flush(sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return status


def flush(*streams: object) -> int:
    """Returns 120, as Python exits with, if the first stream cannot be flushed."""
    status = 0
    for stream in streams:
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()  # type: ignore[attr-defined]
        except Exception:
            status = 120 if stream is streams[0] else status
    return status


def fork(namespace_count: int, descriptors: list[int]) -> int:
    control, streams, rest = descriptors[0], descriptors[1:4], descriptors[4:]
    # A process cannot change its own pid namespace, only that of its children.
    must(unshare(CLONE_NEWPID) if apart_in else setns(rest[0], 0))
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            confine(
                control,
                streams,
                rest[0 if apart_in else 1 : namespace_count],
                rest[namespace_count:],
            )
            status = run()
        finally:
            os._exit(status)
    return pid


def serve() -> None:
    global highest_descriptor
    requests = _socket.socket(fileno=int(requests_fd))
    exits, exit_bell = os.pipe2(os.O_NONBLOCK)
    _signal.set_wakeup_fd(exit_bell, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    poll = select.poll()
    poll.register(requests, select.POLLIN)
    poll.register(exits, select.POLLIN)
    controls: dict[int, int] = {}
    highest_descriptor = max(exit_bell, requests.fileno())
    gc.collect()
    gc.freeze()
    requests.send(b"ready")
    while True:
        # One at a time: handling one may close another's descriptor.
        for ready, _ in poll.poll()[-1:]:
            if ready == exits:
                os.read(exits, 4096)
                report_exits(controls, poll)
                continue
            if ready != requests.fileno():
                kill(controls, poll, ready)
                continue
            message, rights, _, _ = requests.recvmsg(1, _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS))
            if not message:
                while controls:
                    report_exits(controls, poll, 0)
                return
            descriptors = memoryview(rights[0][2]).cast("i").tolist() if rights else []
            if not descriptors:
                continue
            highest_descriptor = max(highest_descriptor, *descriptors)
            try:
                controls[fork(message[0], descriptors)] = descriptors[0]
                poll.register(descriptors.pop(0), select.POLLRDHUP)
            except (OSError, IndexError):
                pass  # The sandbox is gone. If it is not, its init starts a cold interpreter.
            for descriptor in descriptors:
                os.close(descriptor)


def kill(controls: dict[int, int], poll: select.poll, hung_up: int) -> None:
    poll.unregister(hung_up)
    os.kill(next(pid for pid in controls if controls[pid] == hung_up), _signal.SIGKILL)


def report_exits(controls: dict[int, int], poll: select.poll, options: int = os.WNOHANG) -> None:
    while controls:
        pid, status, used = os.wait4(-1, options)
        if pid == 0:
            return
        # A fork can ask to be traced by its parent, and pass that on to its own children.
        if os.WIFSTOPPED(status):
            os.kill(pid, _signal.SIGKILL)
            continue
        if pid not in controls:
            continue
        control = controls.pop(pid)
        microseconds = (used.ru_utime + used.ru_stime) * 1e6
        try:  # noqa: SIM105
            os.write(control, b"%d %d %d" % (status, microseconds, used.ru_maxrss * 1024))
        except OSError:
            pass  # The sandbox is gone.
        # It may or may not be registered by now.
        poll.register(control)
        poll.unregister(control)
        os.close(control)


highest_descriptor = 0
del sys.argv[1:]
for name in filter(None, modules.split(",")):
    __import__(name)
exec(compile(source, "<string>", "exec", dont_inherit=True), MAIN.__dict__)
MAIN.__name__ = "__main__"
for held in CAP_SYS_CHROOT, CAP_SYS_ADMIN:
    must(prctl(PR_CAPBSET_DROP, held, None, 0, 0))
serve()
