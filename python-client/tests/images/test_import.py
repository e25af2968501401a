"""Images from archives and from Docker, and `rollfarm image`."""

import gzip

from harness.host import docker
from harness.images import Image, oci_layout, tar
from rollfarm import Task


def test_every_form_of_archive_gives_the_same_files(store, busybox, in_docker, tmp_path):
    image = Image(busybox, tar({"note": "ours"}))
    foreign = Image(tar({"note": "theirs"}), architecture="s390x")
    docker("save", "--output", tmp_path / "saved.tar", in_docker(image))
    (tmp_path / "layout.tar").write_bytes(oci_layout(foreign, image))
    store.image("import", "saved", "saved.tar")
    store.image("import", "layout", "layout.tar")
    store.image("import", "piped", "-", input=gzip.compress(image.saved(), 1))
    assert {row["digest"] for row in store.images().values()} == {image.digest}
    store.image("import", "root", "-", input=busybox)
    assert len(store.layers()) == 2
    assert store("exec", "--runtime=local", "--image=layout", "--", "cat", "/note").stdout == "ours"


def test_a_bad_archive_is_refused_with_the_reason_and_changes_nothing(store, busybox):
    store.image("import", "kept", "-", input=tar({"note": "kept"}))
    before = store.images()["kept"]["digest"], store.layers()
    swapped = Image(tar({"a": ""}))
    swapped.layers = [tar({"b": ""})]
    for archive, reason in [
        (b"", "not a tar archive"),
        (b"FROM scratch\n" * 100, "not a tar archive"),
        (busybox[:100_000], "cut short"),
        (gzip.compress(busybox, 1)[:100_000], "cut short"),
        (b"\xfd7zXZ\0\0\0" * 100, "xz"),
        (Image(busybox, architecture="s390x").saved(), "s390x"),
        (swapped.saved(), "damaged"),
    ]:
        assert reason in store.refusal("import", "kept", "-", input=archive)
    huge = {"input": busybox, "env": {"ROLLFARM_IMAGES_MAX_LAYER_SIZE": "100KiB"}}
    assert "max_layer_size" in store.refusal("import", "kept", "-", **huge)
    assert "choose another" in store.refusal("import", "host", "-", input=busybox)
    assert "is a folder" in store.refusal("import", "kept", ".")
    assert "missing.tar" in store.refusal("import", "kept", "missing.tar")
    assert "never" in store.refusal("remove", "never")
    assert (store.images()["kept"]["digest"], store.layers()) == before


def test_a_name_can_be_replaced_and_removed_under_a_running_episode(farm, cli, busybox):
    def put(note):
        archive = Image(busybox, tar({"note": note})).saved()
        assert cli("image", "import", "test-moving", "-", input=archive).returncode == 0
        return farm.episode(Task("test", image="test-moving"))

    with put("first") as first, put("second") as second:
        assert cli("image", "remove", "test-moving").stdout == "removed test-moving\n"
        assert (first.read("/note"), second.read("/note")) == (b"first", b"second")
    assert "test-moving" not in cli("image", "list").stdout


def test_dockers_image_is_followed_and_then_needs_no_docker(store, busybox, in_docker, tmp_path):
    def note(**options):
        return store("exec", "--runtime=local", "--image", name, "--", "cat", "/note", **options)

    name = in_docker(Image(busybox, tar({"note": "first"})))
    assert note().stdout == "first"
    in_docker(Image(busybox, tar({"note": "second"})), name)
    assert note().stdout == "second"
    assert note(env={"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}).stdout == "second"
    assert store.images()[name]["source"] == "docker"
