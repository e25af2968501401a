"""Images that Docker builds: from a task's Dockerfile, or by `rollfarm image build`."""

import os
import shutil

from rollfarm import Build, Task, Verifier

STAMP = "FROM test-busybox\nRUN cat /proc/sys/kernel/random/uuid > /stamp\n"


def built(dockerfile, **options):
    build = Build({"Dockerfile": dockerfile}, **options)
    return Task("test", build=build, verifier=Verifier("true"))


def test_a_dockerfile_is_built_once_however_heavy_and_workers_wait(serve, busybox_image, tmp_path):
    (tmp_path / "docker").write_text(
        f'#!/bin/sh\necho "$1" >> {tmp_path}/calls\nexec {shutil.which("docker")} "$@"\n'
    )
    (tmp_path / "docker").chmod(0o755)
    config = {"worker": {"runtimes": ["local"], "max_grades": 4}}
    server = serve(config, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    server.start_worker(config)
    build, verifier = Build({"Dockerfile": STAMP}), Verifier("cat /stamp")
    tasks = [Task(f"task-{n}", build=build, verifier=verifier) for n in range(16)]
    outcomes = server.connect().grade([(task, "") for task in tasks])
    assert [outcome.reward for outcome in outcomes] == [1] * 16
    assert len({outcome.output for outcome in outcomes}) == 1
    assert (tmp_path / "calls").read_text() == "build\n"


def test_a_build_that_fails_is_the_tasks_error_and_says_why(farm, busybox_image):
    cases = {
        "no such package": built("FROM test-busybox\nRUN echo no such' 'package; exit 1"),
        "does not build": built("FROM test-busybox\nRUM true"),
        "no-such-base": built("FROM no-such-base"),
        "the host's own files": built("FROM host"),
        "did not end within 1s": built("FROM test-busybox\nRUN sleep 999", timeout=1),
    }
    outcomes = farm.grade([(task, "") for task in cases.values()])
    for reason, outcome in zip(cases, outcomes, strict=True):
        assert (outcome.status, outcome.reward) == ("task_error", None), outcome
        assert reason in outcome.error


def test_a_worker_that_cannot_build_says_so(serve, busybox_image, tmp_path):
    config = {"worker": {"runtimes": ["local"]}}
    task = built("FROM test-busybox\nENV NEVER=built")
    [refused] = serve({**config, "images": {"build": False}}).connect().grade([(task, "")])
    assert refused.reward is None and "images.build is off" in refused.error
    no_docker = serve(config, env={"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"})
    [failed] = no_docker.connect().grade([(task, "")])
    assert failed.status == "farm_error" and "needs Docker" in failed.error


def test_a_built_image_shares_its_base_and_leaves_docker_when_removed(store, busybox, tmp_path):
    store.image("import", "base", "-", input=busybox)
    [base] = store.layers()
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/Dockerfile").write_text(
        "\ufeffFROM base AS first\r\nARG WORD\r\nRUN echo $WORD > /word\r\n\r\n"
        "FROM base\r\nCOPY --from=first /word /copied\r\n"
    )
    store.image("build", "made", "recipe", "--build-arg", "WORD=hello")
    done = store("exec", "--runtime=local", "--image=made", "--", "cat", "/copied", "/word")
    assert (done.stdout, done.returncode) == ("hello\n", 1)
    assert store.images()["made"]["layers"] == 2 and base in store.layers()

    store.image("remove", "made", "base")
    assert [name for name in store.images() if name != "host"] == []
    assert base not in store.layers()
    assert store.in_docker() == []
