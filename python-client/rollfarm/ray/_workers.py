"""One actor with a worker on each node, as nodes come and go."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollfarm._errors import Error
from rollfarm.ray._keeper import STOP_SECONDS
from rollfarm.ray._service import Service, say
from rollfarm.ray._settings import Settings

Node = dict[str, Any]
"""A row of `ray.nodes()`."""
Where = Callable[[Node], object]

# Between two actors for one node, so that a node on which none can start is not kept busy.
_REPLACE_SECONDS = 10


def on_node(node_id: str) -> dict[str, Any]:
    """The options of a task or actor that runs on that node, however full it is."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, False)}


def chosen_nodes(where: Where | None) -> dict[str, Node]:
    """By the names of their workers."""
    return {
        f"{node['NodeManagerHostname']}-{node['NodeID'][:8]}": node
        for node in ray.nodes()
        if node["Alive"] and (where is None or where(node))
    }


class RollfarmWorker:
    """The actor."""

    def __init__(self, name: str, url: str, settings: Settings) -> None:
        self._service = Service(
            f"the worker {name}",
            ["worker", f"--url={url}"],
            {"ROLLFARM_TOKEN": settings.worker_token, "ROLLFARM_WORKER_NAME": name},
            settings.files(),
            sweep=["doctor", "--runtime=local"],
            may_finish=True,
        )

    def failure(self) -> str | None:
        return self._service.failure

    def stop(self) -> None:
        self._service.stop()


class _Post:
    """A node's actor, as seen from the farm's."""

    def __init__(self, name: str, node: Node, url: str, settings: Settings) -> None:
        self._name = name
        actor = ray.remote(RollfarmWorker).options(**on_node(node["NodeID"]))
        self.actor = actor.remote(name, url, settings)
        self._made = time.monotonic()
        self._answer = self.actor.failure.remote()
        self._dead = False
        self.failure: str | None = None

    def check(self) -> None:
        """Never waits, so a node that hangs holds up no other."""
        if self._dead or not ray.wait([self._answer], timeout=0)[0]:
            return
        try:
            self.failure = ray.get(self._answer)
            self._answer = self.actor.failure.remote()
        except (RayError, Error) as error:
            self._dead = True
            self.failure = f"the actor of the worker {self._name} has died: {error}"
            say(self.failure)

    def is_to_be_replaced(self) -> bool:
        return self._dead and time.monotonic() > self._made + _REPLACE_SECONDS


class Workers:
    def __init__(self, settings: Settings, where: Where | None) -> None:
        self._settings, self._where = settings, where
        self._posts: dict[str, _Post] = {}

    def follow_nodes(self, url: str) -> None:
        nodes = chosen_nodes(self._where)
        for name, post in list(self._posts.items()):
            post.check()
            if name not in nodes or post.is_to_be_replaced():
                ray.kill(self._posts.pop(name).actor)
        for name in nodes.keys() - self._posts.keys():
            self._posts[name] = _Post(name, nodes[name], url, self._settings)

    def failures(self) -> dict[str, str]:
        return {name: post.failure for name, post in self._posts.items() if post.failure}

    def stop(self) -> None:
        actors = [post.actor for post in self._posts.values()]
        self._posts.clear()
        if stopped := [actor.stop.remote() for actor in actors]:
            ray.wait(stopped, num_returns=len(stopped), timeout=STOP_SECONDS)
        for actor in actors:
            ray.kill(actor)
