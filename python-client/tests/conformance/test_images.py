"""An image behaves as it does in Docker, on every runtime and wherever it came from."""

import secrets

import pytest

from harness.images import Image, imported, tar
from rollfarm import Build, Task, Verifier

TOOL = {"data": "#!/bin/sh\necho tool\n", "mode": 0o755}
SHOW = 'echo "$GREETING"; tool; pwd; id -u; echo "$HOME"'
SHOWN = "a b\ntool\n/home/tester\n1000\n/home/tester\n"
DOCKERFILE = """
FROM test-busybox
COPY tool /opt/bin/
RUN chmod 755 /opt/bin/tool
ENV GREETING="a b" PATH=/opt/bin:$PATH
WORKDIR /home/tester
USER tester
ENTRYPOINT ["/bin/false"]
"""


@pytest.fixture(scope="session")
def odd(busybox):
    """No bash and no Python, and an entry point that would end any container at once."""
    return Image(
        busybox,
        tar({"opt/bin/tool": TOOL}),
        Env=["GREETING=a b", "PATH=/opt/bin:/bin"],
        WorkingDir="/home/tester",
        User="tester",
        Entrypoint=["/bin/false"],
        # Or it would be one image in Docker, which another process of the tests could remove.
        Labels={"rollfarm.test": secrets.token_hex(8)},
    )


@pytest.fixture(params=["archive", "engine", "dockerfile"])
def source(request, binary, tmp_path, odd, in_docker, busybox_image):
    """The fields of a task that has such an image."""
    if request.param == "archive":
        (tmp_path / "odd.tar").write_bytes(odd.saved())
        return {"image": imported(binary, "test-odd", tmp_path / "odd.tar")}
    if request.param == "engine":
        return {"image": in_docker(odd)}
    return {"build": Build({"Dockerfile": DOCKERFILE, "tool": TOOL["data"]})}


def test_an_images_settings_hold_for_every_command(farm, runtime, source):
    verifier = Verifier(command=SHOW, user="tester")
    with farm.episode(Task("test", verifier=verifier, **source)) as episode:
        assert episode.shell(SHOW).text == SHOWN
        assert episode.exec(["sh", "-c", SHOW]).text == SHOWN
        assert episode.exec(["tool"]).text == "tool\n"
        episode.write("note", b"")
        assert episode.shell("stat -c %u /home/tester/note").text == "1000\n"
        assert episode.shell("cd /tmp; exit 3").exit_code == 3
        assert episode.shell("pwd; tool").text == "/tmp\ntool\n"
        assert episode.verify().output == SHOWN


def test_layers_keep_their_owners_links_and_deletions(farm, runtime, binary, busybox, tmp_path):
    lower = {"d/gone": "", "d/old/x": "", "d/own": {"uid": 7, "gid": 8, "mode": 0o4750}, "d/v": "1"}
    upper = {"d/.wh.gone": "", "d/old/.wh..wh..opq": "", "d/old/y": "", "d/v": "2"}
    upper["d/soft"] = {"linkname": "v"}
    (tmp_path / "image.tar").write_bytes(Image(busybox, tar(lower), tar(upper)).saved())
    image = imported(binary, "test-layers", tmp_path / "image.tar")
    with farm.episode(Task("test", image=image, workdir="/d")) as episode:
        result = episode.exec(
            ["sh", "-c", "find . | sort | xargs; stat -c '%u:%g %a' own; cat soft"]
        )
    assert result.text == ". ./old ./old/y ./own ./soft ./v\n7:8 4750\n2"


def test_a_pipeline_gets_only_its_own_input_from_busyboxs_shell(farm, runtime, busybox_image):
    # It runs these without an exec, so they inherit whatever it has read ahead.
    with farm.episode(Task("test", image=busybox_image)) as episode:
        assert episode.shell("echo a | sort | xargs; cut -c1-").text == "a\n"


def test_the_shell_finds_what_start_up_files_put_on_its_path(farm, runtime, debian_image):
    # As conda and nvm do: after the line that makes Debian's .bashrc return unless interactive.
    setup = """
        for name in a b; do mkdir /opt/$name; ln -s /bin/echo /opt/$name/tool-$name; done
        echo 'PATH=/opt/a:$PATH' >> ~tester/.bashrc
        echo 'PATH=/opt/b:$PATH' > /etc/profile.d/b.sh"""
    with farm.episode(Task("test", image=debian_image, user="tester", setup=setup)) as episode:
        assert episode.shell("tool-a one; tool-b two").text == "one\ntwo\n"
        episode.shell("exit")
        assert episode.shell("tool-a one; tool-b two").text == "one\ntwo\n"
