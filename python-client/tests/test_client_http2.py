"""The client's HTTP/2 against that of `h2`, made to do what a proxy may and a farm does not."""

import random
import socket
import threading
from contextlib import contextmanager, suppress

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes, Settings

import rollfarm
from rollfarm._transport import frames
from rollfarm._transport.address import Address
from rollfarm._transport.blocking import BlockingChannel, run
from rollfarm._transport.call import frame

GREETING = frames.pack_settings({})


@contextmanager
def channel_to(serve, token=None):
    def accept():
        with listener.accept()[0] as connection, suppress(ConnectionError):
            serve(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=accept)
        thread.start()
        channel = BlockingChannel(Address(f"127.0.0.1:{listener.getsockname()[1]}", token))
        try:
            yield channel
        finally:
            channel.close()
            thread.join()


def echo(connection, heard):
    """With small windows, no header table, padding, pings, and trailers of several frames."""
    peer = H2Connection(H2Configuration(client_side=False))
    small = {SettingCodes.INITIAL_WINDOW_SIZE: 1000, SettingCodes.HEADER_TABLE_SIZE: 0}
    peer.local_settings = Settings(client=False, initial_values=small)
    peer.initiate_connection()
    connection.sendall(peer.data_to_send())
    body, answering = bytearray(), None
    while data := connection.recv(1 << 16):
        for event in peer.receive_data(data):
            heard.append(event)
            if isinstance(event, events.DataReceived):
                body += event.data
                peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, events.StreamEnded):
                answering = event.stream_id
                peer.ping(b"are you?")
                peer.send_headers(answering, [(":status", "200")])
        while answering and body and peer.local_flow_control_window(answering) > 10_000:
            peer.send_data(answering, bytes(body[:9000]), pad_length=7)
            del body[:9000]
        if answering and not body:
            peer.streams[answering].max_outbound_frame_size = 16384
            peer.send_headers(answering, [("x", "~" * 20_000), ("grpc-status", "0")], True)
            answering = None
        connection.sendall(peer.data_to_send())


def test_messages_of_any_size_pass_through_another_implementation():
    heard, token = [], "~" * 20_000
    with channel_to(lambda connection: echo(connection, heard), token) as channel:
        for size in 0, 1, 995, 996, 70_000, 5 << 20:
            message = random.Random(size).randbytes(size)
            assert run(channel.once("Echo", message)) == message
    requests = [dict(event.headers) for event in heard if isinstance(event, events.RequestReceived)]
    assert [request[b"authorization"].decode() for request in requests] == [f"Bearer {token}"] * 6
    assert sum(isinstance(event, events.PingAckReceived) for event in heard) == 6
    assert not any(isinstance(event, events.StreamReset) for event in heard)


def test_a_request_that_a_stopping_farm_turns_away_is_sent_again():
    def serve(connection):
        peer = H2Connection(H2Configuration(client_side=False))
        peer.initiate_connection()
        while data := connection.recv(1 << 16):
            for event in peer.receive_data(data):
                if isinstance(event, events.StreamEnded):
                    status = statuses.pop(0)
                    peer.send_headers(event.stream_id, [(":status", "200")])
                    if status == "0":
                        peer.send_data(event.stream_id, frame(b"done"))
                    peer.send_headers(event.stream_id, [("grpc-status", status)], True)
            connection.sendall(peer.data_to_send())

    statuses = ["14", "14", "14", "0"]
    with channel_to(serve) as channel:
        channel.redial_seconds = 60
        assert run(channel.unary("Echo", b"")) == b"done"


@pytest.mark.parametrize("seed", range(4))
def test_frames_that_make_no_sense_end_the_call_with_an_error_of_ours(seed):
    chance = random.Random(seed)

    def babble(connection):
        connection.sendall(GREETING)
        connection.recv(1 << 16)
        for _ in range(3):
            payload = chance.randbytes(chance.randrange(12))
            kind, flags, stream = chance.randrange(11), chance.randrange(64), chance.randrange(2)
            connection.sendall(frames.pack(kind, flags, stream, payload))

    for _ in range(50):
        with channel_to(babble) as channel, pytest.raises(rollfarm.Unreachable):
            run(channel.once("Echo", b""))
