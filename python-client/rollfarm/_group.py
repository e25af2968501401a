"""Episodes of one task that were started together."""

from collections.abc import Iterable
from contextlib import AsyncExitStack
from typing import Any

from rollfarm._episode import Episode


class Group(list[Episode]):
    """Comes from `Farm.group`: a list of episodes. Leaving its `with` block closes them all."""

    def __init__(self, group_id: str, episodes: Iterable[Episode]) -> None:
        super().__init__(episodes)
        self._id = group_id
        self._members = tuple(self)

    @property
    def id(self) -> str:
        """Its `group_id` in the records."""
        return self._id

    async def __aenter__(self) -> "Group":
        return self

    async def __aexit__(self, *exception: Any) -> None:
        # The stack hands one episode's error to the rest, so a lost farm is waited for only once.
        stack = AsyncExitStack()
        for episode in reversed(self._members):
            stack.push_async_exit(episode)
        await stack.__aexit__(*exception)
