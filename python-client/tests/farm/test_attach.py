"""A trainer that restarts, and one whose farm does."""

import asyncio
import gc
import pickle

import pytest

import rollfarm
from harness import eventually

TASK = rollfarm.Task("test", verifier=rollfarm.Verifier("test -e done"))
ABANDONED = 'rollfarm_episodes_total{status="abandoned"}'


def test_a_trainer_that_was_killed_finds_its_episode_as_it_left_it(local_server, python):
    source = """
        import signal, rollfarm
        task = rollfarm.Task("test", verifier=rollfarm.Verifier("test -e done"))
        episode = rollfarm.connect().episode(task)
        episode.shell("name=done")
        print(episode.id, flush=True)
        signal.pause()
    """
    env = {"ROLLFARM_URL": local_server.url, "ROLLFARM_TOKEN": local_server.token}
    trainer = python.start(source, env=env)
    episode_id = trainer.stdout.readline().strip()
    trainer.kill()
    trainer.wait()
    with local_server.connect() as farm, farm.attach(episode_id) as episode:
        assert (episode.id, episode.runtime) == (episode_id, "local")
        episode.shell("touch $name")
        outcome = episode.verify()
    assert outcome.reward == 1


def test_an_ended_episode_attaches_and_gives_its_outcome(local_server):
    async def attach(episode_id):
        async with rollfarm.aio.connect(local_server.url, token=local_server.token) as farm:
            async with farm.attach(episode_id) as episode:
                with pytest.raises(rollfarm.EpisodeEnded):
                    await episode.shell("true")
                return await episode.verify()

    outcome = local_server.connect().episode(TASK).verify()
    assert asyncio.run(attach(outcome.episode_id)) == outcome


@pytest.mark.parametrize("episode_id", ["", "unknown", "0" * 32])
def test_an_unknown_episode_is_not_found(local_server, episode_id):
    with pytest.raises(rollfarm.Refused) as refused:
        local_server.connect().attach(episode_id)
    assert refused.value.code == "NOT_FOUND"


def test_an_attached_episode_is_renewed_while_any_handle_lives(own_rpc):
    rpc = own_rpc(farm={"lease": "2s"})
    farm = rpc.server.connect()
    episode = farm.attach(rpc.open().episode_id)
    farm.attach(episode.id)
    gc.collect()
    left = rpc.open().episode_id
    eventually(lambda: rpc.metrics()[ABANDONED])
    assert farm.attach(left).verify().status == "abandoned"
    assert episode.shell("echo alive").stdout == b"alive\n"


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_call_waits_for_a_farm_that_restarts(own_rpc, pool, how):
    old = own_rpc(args=["--no-worker"])
    copy = pickle.loads(pickle.dumps(old.server.connect()))
    with copy as farm:
        getattr(old.server, how)()
        grading = pool.submit(farm.grade, [(TASK, None)])
        own_rpc(like=old.server)
        assert grading.result(timeout=60)[0].status == "scored"
