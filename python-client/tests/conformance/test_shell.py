"""No command wedges the lasting shell."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually
from harness.patience import with_enough_time
from rollfarm import Task


def next_works(episode):
    result = episode.shell("echo ok", timeout=60)
    return (result.exit_code, result.stdout, result.stderr) == (0, b"ok\n", b"")


def test_directory_variables_and_functions_last(episode):
    episode.shell("cd /tmp; export A=1; B=2; f() { echo hi; }")
    assert episode.shell("pwd; echo $A $B; f").stdout == b"/tmp\n1 2\nhi\n"


def test_a_here_document_needs_no_final_newline(episode):
    result = episode.shell("cat <<'X'\none $A\ntwo\nX")
    assert (result.exit_code, result.stdout) == (0, b"one $A\ntwo\n")


@pytest.mark.parametrize("command", ['echo "never closed', "if true; then", "echo $(", ")", "a |"])
def test_a_syntax_error_fails_without_waiting_for_more(episode, command):
    result = episode.shell(command, timeout=120)
    assert result.exit_code != 0 and not result.timed_out
    assert b"syntax error" in result.stderr or b"unexpected EOF" in result.stderr
    assert next_works(episode)


def test_a_failure_under_set_e_ends_only_its_command(episode):
    episode.shell("set -e")
    assert episode.shell("false").exit_code == 1
    assert next_works(episode)


def test_exit_keeps_the_directory_and_exported_variables(episode):
    episode.shell("cd /tmp; export A='a b'")
    assert episode.shell("exit 3").exit_code == 3
    assert episode.shell('pwd; echo "$A"').stdout == b"/tmp\na b\n"


def test_a_trap_on_exit_runs_and_costs_no_state(episode):
    episode.shell("f() { echo f; }; trap 'echo \"it'\\''s\" $? >>/tmp/ran\n# done' EXIT")
    episode.shell("B=1")
    assert episode.shell("cd /tmp; export A=2; exit 3").exit_code == 3
    assert episode.shell("pwd; echo $A $B; f; cat ran").stdout == b"/tmp\n2 1\nf\nit's 3\n"


def test_text_that_looks_like_the_shells_own_variables_outlasts_it(episode):
    text = "a'\"\\\nUID=1000\nRANDOM\n#verbatim\ndeclare -x PPID=1\nz"
    function = "f() { cat <<BASH\nit's\nUID=1000\nBASH\n}; g() { echo g; }"
    episode.shell(f"export A={shlex.quote(text)}; B=$A; {function}")
    episode.shell("exit")
    assert episode.shell('echo "$A$B"; f; g').text == f"{text}{text}\nit's\nUID=1000\ng\n"


@pytest.mark.parametrize(
    "command",
    [
        "set -r",
        "enable -n .",
        "enable -n command",
        "command() { echo hi; }",
        "command() { :; }; builtin() { :; }; unset() { :; }",
        "ulimit -n 4",
        "mv /dev/shm/.shell-0 /dev/shm/moved",
    ],
)
def test_a_shell_that_can_run_no_more_commands_is_replaced(episode, command):
    episode.shell("cd /tmp; B=1; f() { echo f; }")
    result = episode.shell(command, timeout=120)
    assert (result.exit_code, result.timed_out) == (0, False)
    assert (
        episode.shell("echo once >>ran; pwd; echo $B; f; cat ran").stdout == b"/tmp\n1\nf\nonce\n"
    )
    assert next_works(episode)


@pytest.mark.parametrize(
    ("command", "code"), [("cat", 0), ("python3 -c 'input()'", 1), ("read x", 1)]
)
def test_a_command_that_reads_finds_the_end_of_input(episode, command, code):
    result = episode.shell(command, timeout=120)
    assert (result.exit_code, result.timed_out) == (code, False)
    assert next_works(episode)


def test_a_command_of_a_mebibyte_runs_whole(episode):
    result = episode.shell(f"x={'a' * 2**20}; echo ${{#x}}")
    assert result.stdout == b"1048576\n"
    assert episode.shell("/bin/echo ok").stdout == b"ok\n"


def test_a_command_too_large_to_send_is_a_result(episode):
    result = episode.shell("#" * (17 * 2**20))
    assert result.exit_code == 126 and b"limit" in result.stderr
    assert next_works(episode)


@pytest.mark.parametrize(
    "command",
    [
        "kill -9 $$",
        "kill -9 -1",
        "exec true",
        "exec >/dev/null 2>&1",
        "exec <&- >&- 2>&-",
        "set -u; echo $unset",
        "break; continue; return",
        "PATH=; IFS=o",
        "read() { :; }; printf() { :; }; eval() { :; }",
        "mkdir /tmp/gone; cd /tmp/gone; rmdir /tmp/gone; exit",
        "kill -SEGV $$",
        pytest.param("ulimit -s 256; f() { f; }; f", id="overflow"),
        b"echo \xff\x00 \x04\x03",
    ],
)
def test_the_shell_survives_anything_typed_into_it(episode, command):
    assert not episode.shell(command, timeout=120).timed_out
    assert next_works(episode)


@pytest.mark.parametrize(
    "command",
    [
        "kill -STOP $$",
        "exec sleep 1000",
        "while :; do :; done",
        "trap '' TERM INT HUP; while :; do :; done",
        "set -n",
        'for fd in $(ls /proc/$$/fd); do eval "exec $fd>&-"; done',
    ],
)
def test_the_shell_is_back_after_a_command_that_would_hold_it_for_ever(episode, command):
    def attempt(timeout):
        began = episode.shell(f"echo began; {command}", timeout=timeout).stdout
        assert next_works(episode)
        return began

    with_enough_time(attempt)


def test_a_shell_that_is_not_bash_lasts_and_survives_too(farm, runtime, busybox_image):
    with farm.episode(Task(id="busybox", image=busybox_image)) as episode:
        episode.shell("cd /tmp; export A=1")
        for command, code in ('echo "never', 2), ("cat", 0), ("exit 3", 3), ("kill -9 $$", 137):
            assert episode.shell(command, timeout=120).exit_code == code
            assert episode.shell("echo $A $PWD | sort").stdout == b"1 /tmp\n"
        for command in "command() { echo hi; }", "ulimit -m 500000":
            assert episode.shell(command, timeout=120).exit_code == 0
            assert next_works(episode)
        episode.shell("B='a\nUID=1000\nz'; trap 'echo $? >/tmp/ran' EXIT")
        assert episode.shell("A=2; exit 3").exit_code == 3
        assert episode.shell('echo $A "$B"; cat ran').stdout == b"2 a\nUID=1000\nz\n3\n"
        for hang in "sleep 1000", "while :; do :; done":
            assert episode.shell(hang, timeout=0.3).timed_out
            assert next_works(episode)


def test_a_timeout_keeps_the_shells_state(episode):
    episode.shell("cd /tmp; export A=1")
    assert episode.shell("sleep 1000", timeout=0.3).timed_out
    assert episode.shell("pwd; echo $A").stdout == b"/tmp\n1\n"


def test_commands_sent_at_once_take_turns(episode):
    command = "n=${count:-0}; sleep 0.02; count=$((n + 1)); echo $count"
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(episode.shell, [command] * 8))
    assert sorted(int(result.stdout) for result in results) == list(range(1, 9))


def test_other_steps_run_beside_a_shell_command(episode):
    with ThreadPoolExecutor(1) as threads:
        command = "touch /tmp/began; until [ -e /tmp/go ]; do sleep 0.02; done; echo done"
        waiting = threads.submit(episode.shell, command)
        eventually(lambda: episode.exec(["test", "-e", "/tmp/began"]).exit_code == 0)
        episode.write("/tmp/go", b"")
        assert waiting.result().stdout == b"done\n"


def test_exec_has_its_own_directory_and_variables(farm, runtime):
    task = Task(id="exec", workdir="/app", env={"A": "task"}, files={"/app/sub/f": ""})
    with farm.episode(task) as episode:
        episode.shell("cd /tmp; export A=shell")
        show = ["sh", "-c", "pwd; echo $A"]
        assert episode.exec(show).stdout == b"/app\ntask\n"
        assert episode.exec(show, cwd="sub", env={"A": "step"}).stdout == b"/app/sub\nstep\n"


def test_a_program_that_cannot_start_is_a_result(episode):
    missing = episode.exec(["no-such-program"])
    assert missing.exit_code == 127 and b"no-such-program" in missing.stderr
    for wrong in ({"cwd": "/no/such/folder"}, {"user": "no-such-user"}):
        result = episode.exec(["true"], **wrong)
        assert result.exit_code in (126, 127) and b"no" in result.stderr
    assert next_works(episode)
