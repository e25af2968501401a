"""Calls on one event loop share a dial."""

import asyncio

import pytest

from rollfarm._transport.address import Address
from rollfarm._transport.loop import LoopChannel


@pytest.mark.timeout(60)
def test_a_call_that_comes_just_as_the_dial_ends_gets_its_link(server, monkeypatch):
    async def two_calls():
        loop, dials = asyncio.get_running_loop(), []

        def dial_later(_, work, *args):
            dials.append((loop.create_future(), work(*args)))
            return dials[-1][0]

        monkeypatch.setattr(loop, "run_in_executor", dial_later)
        channel = LoopChannel(Address(server.url, server.token))
        first = asyncio.create_task(channel.link())
        await asyncio.sleep(0)
        [(dial, link)] = dials
        dial.set_result(link)
        assert await channel.link() is await first is link
        channel.close()

    asyncio.run(two_calls())
