"""`ShellAgent`, against a server that follows a script, and against llama.cpp."""

import json
import threading
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import rollfarm
from harness import llama, records
from harness.manual import example
from harness.rpc import fetch

TASK = rollfarm.Task(
    "touch", instruction="Make /tmp/done.", verifier=rollfarm.Verifier("test -e /tmp/done")
)
TOUCH = "Like so:\n```bash\ntouch /tmp/done; echo made\n```"


def completion(text, prompt=None, chosen=None, finish="stop"):
    """With ids, it has the shape of vLLM's."""
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish}
    if prompt is None:
        return 200, {"choices": [choice]}
    choice |= {"token_ids": chosen, "logprobs": {"content": [{"logprob": -it} for it in chosen]}}
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(chosen)}
    return 200, {"choices": [choice], "prompt_token_ids": prompt, "usage": usage}


@pytest.fixture
def model():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.requests.append((self.path, self.headers["authorization"], body))
            status, reply = server.script.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@pytest.fixture
def play(local_server):
    """Gives the attempts, the rows of their group, and the metadata of their annotations."""

    def play(agent, task=TASK, **options):
        run = str(uuid.uuid4())
        with rollfarm.connect(local_server.url, token=local_server.token) as farm:
            done = list(farm.rollout([task], agent, run=run, **options))
            farm.flush()
        (group,) = rollfarm.read_groups(local_server.out, run)
        notes = [row for row in records(local_server.out, "annotations") if row["run"] == run]
        return (
            done,
            group.to_pylist(),
            [json.loads(it["metadata"]) for it in notes if it["metadata"]],
        )

    return play


def test_it_runs_each_command_until_a_reply_has_none(model, play):
    model.script = [
        (503, {}),
        completion("```python\nx\n```\n````sh\nseq 1000 # ```\nexit 3\n````"),
        completion("```bash\nrm", finish="length"),
        completion(f"<think>\n```bash\necho no\n```\n</think>{TOUCH}"),
        completion("Done."),
    ]
    agent = rollfarm.ShellAgent(model.url, "m", api_key="k", sampling={"top_p": 0.5}, max_output=10)
    (done,), (row,), (note,) = play(agent)
    assert (done.reward, note, row["policy_version"]) == (1, {"stop": "done", "turns": 4}, "m")
    assert [{"role": it["role"], "content": it["content"]} for it in row["messages"]] == done.value
    task, long, cut, made = (it["content"] for it in done.value if it["role"] == "user")
    assert (task, made) == (TASK.instruction, "[exit code 0]\nmade\n") and "cut off" in cut
    assert long == "[exit code 3]\n1\n2\n3\n[3883 characters left out]\n1000\n"
    last = {"model": "m", "top_p": 0.5, "messages": done.value[:-1]}
    assert model.requests[-1] == ("/v1/chat/completions", "Bearer k", last)


def test_tokens_are_those_that_the_model_saw_even_if_its_template_rewrites_a_turn(model, play):
    model.script = [
        completion(TOUCH, [1, 2], [3]),
        completion(TOUCH, [1, 2, 3, 4], [5, 6]),
        completion("Done.", [1, 2, 9], [7]),
    ]
    _, rows, _ = play(rollfarm.ShellAgent(model.url, "m", tokens=True, policy_version=4))
    assert [(it["token_ids"], it["logprobs"], it["loss_mask"]) for it in rows] == [
        ([1, 2, 3, 4, 5, 6], [0, 0, -3, 0, -5, -6], [False, False, True, False, True, True]),
        ([1, 2, 9, 7], [0, 0, 0, -7], [False, False, False, True]),
    ]
    assert {it["policy_version"] for it in rows} == {"4"}


@pytest.mark.parametrize("stop", ["context_full", "max_turns", "step_limit"])
def test_a_model_that_never_stops_is_still_scored(model, play, stop):
    full = 400, {"error": {"message": "This model's maximum context length is 8 tokens"}}
    model.script = [completion(TOUCH), full if stop == "context_full" else completion(TOUCH)]
    limits = rollfarm.Limits(steps=1 if stop == "step_limit" else 9)
    task = rollfarm.Task("limited", verifier=TASK.verifier, limits=limits)
    (done,), _, (note,) = play(rollfarm.ShellAgent(model.url, "m", max_turns=2), task)
    assert (done.reward, note["stop"]) == (1, stop)


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        ((404, {"error": "no such model"}), "answered 404"),
        ((200, {"hello": 1}), "gave no chat completion"),
        ((400, {"error": "over the context length"}), "instruction does not fit"),
        (completion("Done."), "does not give token ids"),
    ],
)
def test_a_failing_server_is_an_error_and_never_a_zero(model, play, reply, problem):
    model.script = [reply]
    (done,), _, _ = play(rollfarm.ShellAgent(model.url, "m", tokens=True), on_error="mask")
    assert (done.reward, type(done.error)) == (None, rollfarm.ModelError)
    assert problem in str(done.error)


@pytest.fixture(scope="module")
def llama_url(tmp_path_factory):
    log = tmp_path_factory.mktemp("llama") / "log"
    with llama.serve(log, "--ctx-size", "512", "--parallel", "1") as url:
        yield url


def detokenize(url, tokens):
    body = json.dumps({"tokens": tokens}).encode()
    with fetch(urllib.request.Request(url.replace("/v1", "/detokenize"), body)) as response:
        return json.load(response)["content"]


@pytest.mark.slow
def test_a_real_model_completes_episodes_and_its_tokens_are_recorded(llama_url, play):
    task = rollfarm.Task(
        "touch",
        instruction="Run the command: touch /tmp/done",
        verifier=TASK.verifier,
    )
    # A model this small needs help with the fence. The command is its own.
    grammar = r'root ::= "```bash\n" [a-z /]{1,30} "\n```"'
    sampling = {"temperature": 0, "max_tokens": 40, "grammar": grammar}
    agent = rollfarm.ShellAgent(
        llama_url, "smol", system="Be brief.", max_turns=2, sampling=sampling, tokens=True
    )
    done, rows, notes = play(agent, task, attempts=2)
    assert [it.reward for it in done] == [1, 1], done[0].value
    assert [(it["turns"], it["turns_without_tokens"]) for it in notes] == [(2, 0)] * 2
    for attempt in done:
        own = [row for row in rows if row["episode_id"] == attempt.outcome.episode_id]
        each = [zip(it["token_ids"], it["logprobs"], it["loss_mask"], strict=True) for it in own]
        chosen = [(token, logprob) for row in each for token, logprob, mask in row if mask]
        said = "".join(it["content"] for it in attempt.value if it["role"] == "assistant")
        text = detokenize(llama_url, [token for token, _ in chosen]).replace("<|im_end|>", "")
        assert text.split() == said.split()
        assert all(logprob <= 0 for _, logprob in chosen) and sum(it for _, it in chosen) < 0
        assert task.instruction in detokenize(llama_url, own[0]["token_ids"])


@pytest.mark.slow
def test_a_real_servers_full_context_is_recognised(llama_url, play):
    task = rollfarm.Task("long", instruction="word " * 1000)
    (done,), _, _ = play(rollfarm.ShellAgent(llama_url, "smol"), task, on_error="mask")
    assert "instruction does not fit" in str(done.error)


def test_the_manuals_example_runs(model, python, tmp_path):
    model.script = [completion("Done.", [1], [2])] * 8
    (tmp_path / "tasks").mkdir()
    for path, text in {
        "task.toml": 'environment.docker_image = "host"',
        "instruction.md": "Rest.",
        "tests/test.sh": "true",
    }.items():
        (file := tmp_path / "tasks/rest" / path).parent.mkdir(exist_ok=True)
        file.write_text(text)
    source = example("rollouts.md", "The shell agent").replace(
        "http://127.0.0.1:8000/v1", model.url
    )
    printed = python.output(source, env={"ROLLFARM_WORKER_RUNTIMES": '["local"]'})
    assert printed.splitlines() == ["rest 0.0 Done."] * 8
