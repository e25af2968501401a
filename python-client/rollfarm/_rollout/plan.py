"""Which attempts a rollout has to make, given those that the records already hold."""

from collections import defaultdict
from dataclasses import dataclass, field

from rollfarm import _decoding, _encoding
from rollfarm._results import Outcome
from rollfarm._task import Task
from rollfarm._transport.channel import Channel, request_id
from rollfarm.v1 import farm_pb2

_Recorded = farm_pb2.ListOutcomesResponse.Episode


@dataclass(eq=False)
class Group:
    """The attempts at one task."""

    task: Task
    id: str = field(default_factory=request_id)
    earlier: dict[int, Outcome] = field(default_factory=dict)
    """Those that an earlier rollout has finished, by number."""
    scored: int = 0


async def recall(channel: Channel, groups: list[Group], run: str, attempts: int) -> None:
    """Has each group carry on with the run's newest group of the same task."""
    recorded: dict[str, dict[str, list[_Recorded]]] = defaultdict(lambda: defaultdict(list))
    known_ids = set()
    request = farm_pb2.ListOutcomesRequest(run=run)
    while True:
        response = await channel.unary("ListOutcomes", request.SerializeToString())
        page = farm_pb2.ListOutcomesResponse.FromString(response)
        for episode in page.episodes:
            if episode.group_id and not episode.parent_id:
                recorded[episode.task_digest][episode.group_id].append(episode)
                known_ids.add(episode.outcome.task_id)
        if not page.next_page:
            break
        request.page = page.next_page

    alike = defaultdict(list)
    for group in groups:
        if group.task.id in known_ids:
            alike[await _digest(channel, group.task)].append(group)
    for digest, wanted in alike.items():
        # Ids sort by time.
        found = sorted(recorded[digest].values(), key=lambda it: min(map(_id, it)))
        for group, episodes in zip(wanted, found[-len(wanted) :], strict=False):
            group.id = episodes[0].group_id
            for episode in episodes:
                outcome = _decoding.outcome(episode.outcome)
                if episode.attempt < attempts and _is_finished(group.task, outcome):
                    group.earlier[episode.attempt] = outcome
            group.scored = sum(outcome.status == "scored" for outcome in group.earlier.values())


def _id(episode: _Recorded) -> str:
    return episode.outcome.episode_id


def _is_finished(task: Task, outcome: Outcome) -> bool:
    if outcome.status == "unscored":
        return outcome.end_reason != "closed" or task.verifier is None
    return outcome.status == "scored"


async def _digest(channel: Channel, task: Task) -> str:
    """From the farm, since two protobuf libraries need not encode a task alike."""
    request = _encoding.field(farm_pb2.DigestTaskRequest.TASK_FIELD_NUMBER, _encoding.task(task))
    return farm_pb2.DigestTaskResponse.FromString(
        await channel.unary("DigestTask", request)
    ).task_digest
