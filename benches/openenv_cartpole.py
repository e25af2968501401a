"""CartPole on OpenEnv's own server and client, with no container and no thread for a step.

For each number of seconds on stdin, it plays that long and prints its steps a second.
"""

import asyncio
import multiprocessing
import random
import socket
import sys
import time
from typing import Any

import gymnasium
import uvicorn
from openenv.core import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Push(Action):  # type: ignore[misc]
    push: int


class Pole(Observation):  # type: ignore[misc]
    values: list[float]


class CartPole(Environment):  # type: ignore[misc]
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self.env = gymnasium.make("CartPole-v1")

    def reset(self, **_: Any) -> Pole:
        return Pole(values=self.env.reset()[0].tolist())

    def step(self, action: Push, **_: Any) -> Pole:
        values, reward, terminated, truncated, _info = self.env.step(action.push)
        return Pole(values=values.tolist(), reward=reward, done=terminated or truncated)

    async def reset_async(self, **_: Any) -> Pole:
        return self.reset()

    async def step_async(self, action: Push, **_: Any) -> Pole:
        return self.step(action)

    @property
    def state(self) -> State:
        return State()


def serve(listener: socket.socket) -> None:
    app = create_fastapi_app(CartPole, Push, Pole, max_concurrent_envs=4096)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", ws_ping_interval=None)).run([listener])


async def play(client: Any, until: float) -> int:
    steps = 0
    while time.perf_counter() < until:
        result = await client.step({"push": random.getrandbits(1)})
        steps += int(result.reward)
        if result.done:
            await client.reset()
    return steps


async def take_turns(url: str, connections: int) -> None:
    clients = [GenericEnvClient(url, connect_timeout_s=120) for _ in range(connections)]
    for client in clients:
        await client.connect()
        await client.reset()
    while line := await asyncio.to_thread(sys.stdin.readline):
        began = time.perf_counter()
        steps = await asyncio.gather(*(play(client, began + float(line)) for client in clients))
        print(sum(steps) / (time.perf_counter() - began), flush=True)
    for client in clients:
        await client.close()


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = multiprocessing.get_context("fork").Process(target=serve, args=[listener])
        server.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            asyncio.run(take_turns(url, int(sys.argv[1])))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
