"""SandboxFusion's `/run_code`, by plain HTTP and through the real clients."""

import base64
import json
import os
import signal
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually, records
from harness.host import of_each
from harness.manual import example, promised
from harness.pypi import installed
from harness.rpc import fetch
from rollfarm.v1 import farm_pb2

# verl's package imports PyTorch and Ray. Its scorer needs neither, so its parents stay empty.
VERL_SCORER = """
import importlib.util, sys, types
(root,) = importlib.util.find_spec("verl").submodule_search_locations
for name in ["verl", "verl.utils", "verl.utils.reward_score"]:
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [root + name[4:].replace(".", "/")]
"""

AT_ONCE = """
import os, threading
from concurrent.futures import ThreadPoolExecutor

base = os.environ["FARM_HTTP"] + "/sandbox-fusion/" + os.environ["ROLLFARM_TOKEN"]
CODES = ["print(int(input()) * 2)", "print(int(input()) * 2)", "print(input())", "1 / 0"]

def at_once(work):
    start = threading.Barrier(256)
    with ThreadPoolExecutor(256) as pool:
        return list(pool.map(lambda n: (start.wait(), work(n, CODES[n % 4]))[1], range(256)))
"""


def post(server, code, settings="", token=None, **fields):
    url = f"{server.http}/sandbox-fusion/{token or server.token}/{settings}run_code"
    body = json.dumps({"code": code, "language": "bash", **fields}).encode()
    try:
        response = fetch(urllib.request.Request(url, body))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read()
    return response.status, text if response.status == 401 else json.loads(text)


def rows(rpc, table, **wanted):
    rpc.flush()
    return [row for row in records(rpc.server.out, table) if row.items() >= wanted.items()]


def running(rpc):
    return sum(run.grades for run in rpc.GetStatus(farm_pb2.GetStatusRequest()).runs)


def sleeps(seconds):
    """Whether some sandbox is in `sleep SECONDS`."""
    return any(cmdline == f"sleep\0{seconds}\0".encode() for _, cmdline in of_each("cmdline"))


@pytest.fixture
def real_clients(python):
    folders = [installed("verl==0.9.1", "--no-deps"), installed("sandbox-fusion==0.3.7")]

    def output(server, source):
        path = os.pathsep.join(map(str, folders))
        env = {"FARM_HTTP": server.http, "ROLLFARM_TOKEN": server.token, "no_proxy": "127.0.0.1"}
        return python.output(VERL_SCORER + source, env={**env, "PYTHONPATH": path}, timeout=None)

    return output


def test_code_gets_its_stdin_and_files_and_is_recorded(rpc):
    code = 'cat - data/in >out; echo done; echo "$0" >&2'
    files = {"data/in": base64.b64encode(b"\xff").decode(), "skipped": None}
    status, body = post(
        rpc.server, code, "run=fusion/", stdin="é", files=files, fetch_files=["out", "missing"]
    )
    assert (status, body["status"], body["compile_result"]) == (200, "Success", None)
    ran = {"status": "Finished", "return_code": 0, "stdout": "done\n", "stderr": "snippet.sh\n"}
    assert body["run_result"].items() >= ran.items()
    assert body["files"] == {"out": base64.b64encode("é".encode() + b"\xff").decode()}
    steps = rows(rpc, "steps", run="fusion", episode_id=body["executor_pod_name"])
    assert [(step["action"], step["input"]) for step in steps[1:3]] == [
        ("snippet.sh", code),
        ("bash snippet.sh", "é"),
    ]


@pytest.mark.parametrize(
    ("code", "fields", "ending"),
    [
        ("exit 3", {}, ("Finished", 3)),
        ("sleep 100", {"run_timeout": 0.2}, ("TimeLimitExceeded", None)),
        ("kill -9 -1; kill -9 $$", {}, ("Finished", 137)),
        ("b'x' * (200 << 20)", {"language": "python", "memory_limit_MB": 64}, ("Finished", 137)),
    ],
)
def test_what_the_code_does_wrong_is_a_failure_and_not_an_error(rpc, code, fields, ending):
    status, body = post(rpc.server, code, **fields)
    assert (status, body["status"]) == (200, "Failed")
    assert (body["run_result"]["status"], body["run_result"]["return_code"]) == ending


def test_the_stack_may_take_all_of_the_memory_limit(rpc):
    _, answer = post(rpc.server, "ulimit -s", memory_limit_MB=256)
    assert answer["run_result"]["stdout"] == f"{256 * 1024}\n"


def test_the_code_does_not_replace_a_file_called_main(rpc):
    files = {"main.sh": base64.b64encode(b"echo theirs").decode()}
    _, answer = post(rpc.server, "bash main.sh", files=files)
    assert answer["run_result"]["stdout"] == "theirs\n"


def test_code_runs_only_if_it_compiles(rpc):
    options = {"language": "cpp", "compile_timeout": 60}
    _, good = post(rpc.server, "int main() { return 7; }", **options)
    _, bad = post(rpc.server, "int main() { nonsense }", **options)
    assert (good["compile_result"]["return_code"], good["run_result"]["return_code"]) == (0, 7)
    assert (bad["status"], bad["run_result"]) == ("Failed", None)
    assert "nonsense" in bad["compile_result"]["stderr"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"language": "cobol"}, "cobol is not one of python"),
        ({"language": None}, "not a run_code request"),
        ({"run_timeout": 0}, "run_timeout"),
        ({"files": {"a": "!"}}, "a is not base64"),
        ({"files": {"/proc/a": ""}}, "cannot write /proc/a"),
        ({"memory_limit_MB": 2**50}, "limits.memory"),
        ({"settings": "colour=red/"}, "colour=red"),
        ({"settings": "runtime=none/"}, "no worker has the runtime"),
        ({"settings": "image=no-such-image/"}, "image_failed"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(rpc, options, problem):
    status, body = post(rpc.server, "true", **options)
    assert (status, body["status"]) == (422, "SandboxError") and problem in body["message"]


def test_a_language_that_the_image_lacks_is_not_blamed_on_the_code(rpc):
    answers = {name: post(rpc.server, "", language=name) for name in ["php", "lua", "ruby"]}
    lacking = [name for name in answers if not os.path.exists(f"/usr/bin/{name}")]
    assert lacking
    for name in lacking:
        status, body = answers[name]
        assert status == 422 and f"the image has no {name}" in body["message"]


def test_the_token_is_needed_in_the_path_or_a_header(rpc):
    assert post(rpc.server, "true", token="wrong")[0] == 401
    url, body = f"{rpc.server.http}/run_code", b'{"code": "true", "language": "bash"}'
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(urllib.request.Request(url, body))
    with fetch(urllib.request.Request(url, body, dict(rpc.metadata))) as response:
        assert json.load(response)["status"] == "Success"


def test_hanging_up_cancels_the_code(rpc):
    body = json.dumps({"code": "sleep 4711; true", "language": "bash", "run_timeout": 5000})
    head = f"POST /sandbox-fusion/{rpc.server.token}/run=hung-up/run_code HTTP/1.1"
    with socket.create_connection(("127.0.0.1", int(rpc.server.http.split(":")[2]))) as client:
        client.sendall(f"{head}\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: sleeps(4711))
    (row,) = eventually(lambda: rows(rpc, "episodes", run="hung-up"))
    assert row["status"] == "cancelled"


def test_a_farm_that_cannot_run_the_code_answers_504(own_rpc):
    rpc = own_rpc(args=["--no-worker"], queue={"wait": "200ms"})
    status, body = post(rpc.server, "true")
    assert (status, body["run_result"]) == (504, None) and "queue_timeout" in body["message"]


@pytest.mark.slow
def test_code_whose_worker_dies_is_run_again(own_rpc):
    rpc = own_rpc(farm={"worker_grace": "1s"})
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(post, rpc.server, "sleep 2.4711; echo ok", run_timeout=60)
        eventually(lambda: sleeps(2.4711))
        os.kill(*rpc.server.worker_pids(), signal.SIGKILL)
        assert answer.result()[1]["run_result"]["stdout"] == "ok\n"
    lost, again = rows(rpc, "episodes")
    assert (lost["status"], again["retry_of"]) == ("farm_error", lost["episode_id"])


@pytest.mark.slow
def test_verl_waits_in_the_queue_for_longer_than_its_own_timeout(own_rpc, real_clients):
    rpc = own_rpc(worker={"max_grades": 1})
    source = """
from verl.utils.reward_score.sandbox_fusion import compute_score
cases = {"inputs": [""], "outputs": ["1"]}
print(compute_score(base + "/run_code", None, 256, "```python\\nprint(1)```", cases, timeout=2)[0])
"""
    with ThreadPoolExecutor() as pool:
        pool.submit(post, rpc.server, "sleep 25", run_timeout=60)
        eventually(lambda: running(rpc))
        assert real_clients(rpc.server, AT_ONCE + source).strip() == "1.0"
    (_, waited) = rows(rpc, "episodes")
    assert (waited["started_at"] - waited["queued_at"]).total_seconds() > 2 + 2 + 10


@pytest.mark.slow
def test_verls_scorer_is_right_at_256_requests_at_once(rpc, real_clients):
    source = """
from verl.utils.reward_score.sandbox_fusion import compute_score

def score(n, code):
    cases = {"inputs": [str(n)], "outputs": [str(2 * n)]}
    reward, (case,) = compute_score(base + "/run_code", None, 1024, f"```python\\n{code}```", cases)
    return reward, case["status"]

print(at_once(score))
"""
    each = [(1.0, "success"), (1.0, "success"), (0.0, "wrong_answer"), (0.0, "runtime_error")]
    assert real_clients(rpc.server, AT_ONCE + source).strip() == repr(each * 64)


@pytest.mark.slow
def test_sandbox_fusions_client_is_right_at_256_requests_at_once(rpc, real_clients):
    source = """
from sandbox_fusion import RunCodeRequest, run_code

def run(n, code):
    request = RunCodeRequest(code=code, stdin=str(n), language="python")
    response = run_code(request, base + "/run=fusion-256", max_attempts=1)
    return response.status.value, response.run_result.stdout

print(at_once(run))
"""
    expected = [
        ("Failed", "") if n % 4 == 3 else ("Success", f"{n if n % 4 == 2 else 2 * n}\n")
        for n in range(256)
    ]
    assert real_clients(rpc.server, AT_ONCE + source).strip() == repr(expected)
    assert len(rows(rpc, "episodes", run="fusion-256")) == 256


@pytest.mark.slow
def test_the_manuals_example_prints_what_it_says(rpc, real_clients):
    source = example("integrations.md", "verl")
    assert real_clients(rpc.server, source).splitlines() == promised(source) != []
