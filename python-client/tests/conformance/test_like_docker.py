"""What works in a plain Docker container works in a sandbox."""

import functools

import pytest

from harness.packages import deb, wheel
from rollfarm import Task

CASES = {
    "multiprocessing": (
        "python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1, -2]))'",
        "[1, 2]",
    ),
    "pty": (
        "python3 -c 'import os; a, b = os.openpty(); os.write(b, b\"x\"); print(os.read(a, 1))'",
        "b'x'",
    ),
    "localhost": (
        'python3 -c \'import socket as s; l = s.create_server(("localhost", 80));'
        ' s.create_connection(("localhost", 80)); print(l.accept()[1][0])\'',
        "127.0.0.1",
    ),
    "own_name": (
        "python3 -c 'import socket as s; print(s.gethostbyname(s.gethostname())[:4])'",
        "127.",
    ),
    "git_commit": (
        "git init -q r && cd r && echo 1 > f && git add f"
        " && git -c user.name=t -c user.email=t@localhost commit -qm first && git log --format=%s",
        "first",
    ),
    "chown": ("touch f && chown tester:123 f && stat -c %U:%g f", "tester:123"),
    "su": ("su tester -c 'id -un; echo $HOME'", "tester\n/home/tester"),
    "write_under_usr": ("echo '# more' >> /usr/bin/ldd && tail -1 /usr/bin/ldd", "# more"),
    "rename_image_folder": (
        'python3 -c \'import os; os.rename("/usr/share/doc", "/usr/share/moved")\''
        " && ls -d /usr/share/moved/git",
        "/usr/share/moved/git",
    ),
    "run_compiled_in_tmp": (
        "echo 'int puts(const char*); int main() { puts(\"built\"); }' | gcc -xc - -o /tmp/a"
        " && /tmp/a",
        "built",
    ),
    "standard_devices": (
        "echo a > /dev/stdout; cat <(echo b) /dev/null; head -c2 /dev/urandom | wc -c",
        "a\nb\n2",
    ),
    "ps": ("sleep 1000 & until ps -o comm= $! | grep sleep; do :; done", "sleep"),
}


@pytest.fixture(scope="module")
def episode_on(server, debian_image):
    """The tests stay out of each other's way, so one episode on each runtime serves them all."""
    task = Task(id="debian", image=debian_image, workdir="/app")
    with server.connect() as farm:
        yield functools.cache(lambda runtime: farm.episode(task, runtime=runtime))


@pytest.fixture
def debian(episode_on, runtime):
    assert episode_on(runtime).shell("cd /app").exit_code == 0
    return episode_on(runtime)


@pytest.mark.parametrize("case", CASES)
def test_it_works_as_in_docker(debian, case):
    command, expected = CASES[case]
    result = debian.shell(command, timeout=120)
    assert (result.exit_code, result.stdout.decode()) == (0, expected + "\n"), result.text


def test_dpkg_installs_a_package(debian, tmp_path):
    debian.write("greeting.deb", deb(tmp_path).read_bytes())
    result = debian.shell("dpkg -i greeting.deb >&2 && greeting")
    assert result.stdout == b"hello\n", result.text


@pytest.mark.heavy
def test_pip_installs_a_wheel(debian, tmp_path):
    built = wheel(tmp_path)
    debian.write(built.name, built.read_bytes())
    install = f"python3 -m pip install --no-index --break-system-packages {built.name}"
    result = debian.shell(f"{install} >&2 && python3 -m greeting")
    assert result.stdout == b"hello\n", result.text


def test_another_user_can_write_to_its_own_output(debian):
    result = debian.exec(["sh", "-c", "id -un > /dev/stdout; echo e > /dev/stderr"], user="tester")
    assert (result.stdout, result.stderr) == (b"tester\n", b"e\n")
