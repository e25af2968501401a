"""The store stays under its cap, and a run may use more images than fit."""

import json

import pytest

from harness import eventually
from harness.images import Image, tar
from harness.tasks import harbor_task, reward_if
from rollfarm import Task

MIB = 2**20


def filler(word):
    return tar({"filler": bytes(MIB), "note": word})


def test_the_least_recently_used_goes_first_and_an_import_never(puller, hub):
    puller.env["ROLLFARM_IMAGES_MAX_SIZE"] = "4.5MiB"
    puller.image("import", "imported", "-", input=filler("imported"))
    old, used, new = (hub.push(name, Image(filler("base"), filler(name))) for name in "abc")
    puller.image("pull", used, old)
    puller.image("pull", used)
    assert set(puller.images()) == {"imported", old, used}
    puller.image("pull", new)
    assert set(puller.images()) == {"imported", used, new}
    assert len(puller.layers()) == 4

    large = tar({"filler": bytes(4 * MIB)})
    assert "images.max_size" in puller.refusal("import", "large", "-", input=large)


def test_an_image_in_use_stays_and_goes_once_it_is_not(puller, hub, busybox, serve):
    puller.env["ROLLFARM_IMAGES_MAX_SIZE"] = "1KiB"
    first, second = (hub.push(name, Image(busybox, filler(name))) for name in "ab")
    farm = serve(env=puller.env).connect()
    with farm.episode(Task("test", image=first)) as episode:
        with farm.episode(Task("test", image=second)):
            pass
        eventually(lambda: second not in puller.images())
        assert episode.shell("cat /note").text == "a"
    eventually(lambda: first not in puller.images())
    with farm.episode(Task("test", image=second)) as again:
        assert again.read("/note") == b"b"


@pytest.mark.parametrize("count", [24, pytest.param(300, marks=pytest.mark.slow)])
def test_a_run_may_use_more_images_than_the_store_holds(puller, hub, busybox, tmp_path, count):
    for n in range(count):
        name = hub.push(f"i{n}", Image(busybox, tar({"note": f"{n}\n", "pad": bytes(MIB)})))
        harbor_task(tmp_path / f"tree/{n}", image=name, test=reward_if(f"grep -qx {n} /note"))
    puller.env |= {"ROLLFARM_IMAGES_MAX_SIZE": "8MiB", "ROLLFARM_WORKER_MAX_GRADES": 2}
    done = puller("run", "tree", "--agent=nop", "--json")
    assert json.loads(done.stdout)["passed"] == count, done.stdout
    assert len(puller.images()) < count / 2
