"""Images from a registry, on a machine that has no Docker."""

import json
import os
from contextlib import closing

import pytest

from harness import free_port
from harness.host import docker
from harness.images import Image, tar
from harness.registry import PASSWORD, USER, Registry
from rollfarm import Task, Verifier


@pytest.fixture
def private(busybox, in_docker, tmp_path):
    """The name of an image that Docker has pushed, after a login that is saved in `login/`."""
    with closing(Registry(tmp_path)) as registry:
        name = f"{registry.host}/team/image:1"
        in_docker(Image(busybox, tar({"note": "private"})), name)
        config = ["--config", tmp_path / "login"]
        login = ["login", "--username", USER, "--password-stdin", registry.host]
        docker(*config, *login, input=PASSWORD.encode())
        docker(*config, "push", name)
        yield name


def test_a_pull_uses_the_credentials_that_docker_has_saved(puller, private, tmp_path):
    assert "docker login" in puller.refusal("pull", private)
    logged_in = {"DOCKER_CONFIG": tmp_path / "login"}
    assert "check the name" in puller.refusal("pull", private + "0", env=logged_in)
    done = puller("exec", "--image", private, "--", "cat", "/note", env=logged_in)
    assert done.stdout == "private", done.stderr
    assert puller.images()[private]["source"] == "registry"

    (tmp_path / "docker").mkdir()
    (tmp_path / "docker/config.json").write_text('{"credsStore": "test"}')
    helper, path = tmp_path / "docker-credential-test", {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    helper.touch(0o755)
    for password in PASSWORD, "not-the-password":
        helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': USER, 'Secret': password})}'")
        done = puller("image", "pull", private, env=path)
        assert (done.returncode == 0) == (password == PASSWORD), done.stderr
        assert password not in done.stdout + done.stderr


def test_each_layer_is_downloaded_once_and_for_this_machine(puller, hub, busybox, serve):
    foreign = Image(tar({"note": "foreign"}), architecture="s390x")
    names = [hub.push(f"i{n}", foreign, Image(busybox, tar({"note": str(n)}))) for n in range(3)]
    tasks = [Task(name, image=name, verifier=Verifier("cat /note")) for name in names]
    outcomes = serve(env=puller.env).connect().grade([(task, "") for task in tasks * 4])
    assert [outcome.output for outcome in outcomes] == ["0", "1", "2"] * 4, outcomes
    # One base, and a config and a top layer for each.
    assert len(hub.downloads) == len(set(hub.downloads)) == 7


def test_a_stored_image_changes_only_when_it_is_pulled_again(puller, hub, busybox):
    name = hub.push("moving", Image(busybox, tar({"note": "first"})))
    # A proxy is for the internet, and this one does not exist.
    puller.image("pull", name, env={"http_proxy": f"http://127.0.0.1:{free_port()}"})
    hub.push("moving", Image(busybox, tar({"note": "second"})))
    assert puller("exec", "--image", name, "--", "cat", "/note").stdout == "first"
    puller.image("pull", name)
    assert puller("exec", "--image", name, "--", "cat", "/note").stdout == "second"


def test_a_missing_image_is_the_tasks_error_and_an_outage_the_farms(puller, hub, busybox, serve):
    farm = serve(env=puller.env).connect()

    def attempt(name, *failures):
        hub.failures[:] = failures
        [outcome] = farm.grade([(Task("test", image=name, verifier=Verifier("true")), "")])
        return outcome.status, outcome.reward

    assert attempt(hub.push("brief", Image(busybox)), 503, 429) == ("scored", 1)
    assert attempt(f"{hub.host}/missing") == ("task_error", None)
    foreign = Image(busybox, architecture="s390x")
    assert attempt(hub.push("foreign", foreign)) == ("task_error", None)
    assert attempt(hub.push("limited", Image(busybox)), *[429] * 99) == ("farm_error", None)


def test_a_layer_that_is_not_what_its_digest_says_is_never_stored(puller, hub):
    blobs = {}
    Image(tar({"note": "forged"})).publish(blobs)
    name = hub.push("tampered", Image(tar({"note": "honest"})))
    (_, layer, *_), (_, forged, _) = hub.blobs, blobs.values()
    hub.blobs[layer] = forged
    assert layer in puller.refusal("pull", name)
    assert (puller.images(), puller.layers()) == ({}, [])
