"""gRPC on plain sockets, because grpcio is not safe across `fork` while threads are in it.

The client's logic is written once, as coroutines on a `Channel`. On a `LoopChannel` they wait on
the running event loop. On a `BlockingChannel` they never suspend, so `run` takes one to its end
on the caller's thread.
"""
