"""Steps that are under way at once, on one thread, and are collected as they finish."""

import select
from contextlib import suppress
from dataclasses import dataclass

from rollfarm._steps import Steps
from rollfarm._transport.blocking import run
from rollfarm._transport.call import Call, Dropped, frame
from rollfarm.v1 import episode_pb2, farm_pb2


@dataclass(eq=False)
class Sent:
    request: bytes
    call: Call | None = None
    """None once its connection is given up. The request is then sent again, and runs once."""

    def give_up(self) -> None:
        call, self.call = self.call, None
        if call:
            call.link.release(call)


def send(steps: Steps, sent: Sent) -> None:
    frames = frame(sent.request)
    try:
        sent.call = run(steps.channel.start("Step"))
        sent.call.send(frames, last=True)
        run(sent.call.drain())
    except BaseException as error:
        sent.give_up()
        if not isinstance(error, Dropped):
            raise


def first_finished(waiting: list[Sent]) -> Sent:
    if len(waiting) == 1:
        return waiting[0]
    try:
        while True:
            poll, calls = select.poll(), {}
            for sent in waiting:
                if (call := sent.call) is None or call.done:
                    return sent
                call.link.acknowledge(call)
                call.link.flush()
                calls[call.link.socket.fileno()] = call
                writing = select.POLLOUT if call.link.unsent else 0
                poll.register(call.link.socket, select.POLLIN | writing)
            for socket, _ in poll.poll():
                calls[socket].link.read()
    except BaseException:
        # Ctrl-C can land in the middle of a frame.
        for sent in waiting:
            sent.give_up()
        raise


def receive(steps: Steps, sent: Sent) -> episode_pb2.Observation:
    response = None
    try:
        if sent.call:
            with suppress(Dropped):
                response = run(sent.call.receive())
                run(sent.call.receive())
    finally:
        sent.give_up()
    if response is None:
        response = run(steps.channel.unary("Step", sent.request))
    return steps.observation(farm_pb2.StepResponse.FromString(response))
