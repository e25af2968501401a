"""What the client raises. A command that fails is a result, and raises nothing."""

import errno

from rollfarm._results import Outcome


class Error(Exception):
    """The base of all of rollfarm's errors."""


class InvalidInput(Error, ValueError):
    """An argument or a task file is wrong. Nothing was sent."""


class Unreachable(Error, ConnectionError):
    """The farm could not be started or reached, or the connection to it was lost for good."""


class Refused(Error):
    """The farm turned the request down. `code` is the gRPC status, such as `NOT_FOUND`.

    If the queue was full, `retry_after` is the seconds to wait before asking again.
    """

    def __init__(self, code: str, message: str, retry_after: float | None = None) -> None:
        super().__init__(code, message)
        self.code = code
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.args[1]} ({self.code})"


class EpisodeEnded(Error):
    """The episode is over, or ended before it could start. `outcome` says how."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        outcome = self.outcome
        return (
            f"episode {outcome.episode_id} of task {outcome.task_id!r} has ended as "
            f"{outcome.status} ({outcome.end_reason}){outcome.error and ': '}{outcome.error}"
        )


class LimitReached(Error):
    """The episode takes no more steps, for `end_reason`. It can still be verified."""

    def __init__(self, end_reason: str) -> None:
        super().__init__(end_reason)
        self.end_reason = end_reason

    def __str__(self) -> str:
        return f"the episode takes no more steps ({self.end_reason}); call verify() for its reward"


class ModelError(Error):
    """The server of a `ShellAgent`'s model failed, or refused a request."""


class FileError(Error, OSError):
    """A file could not be moved. It is also a `FileNotFoundError` or the like, by its `errno`."""


class _NotFound(FileError, FileNotFoundError): ...


class _Permission(FileError, PermissionError): ...


class _IsADirectory(FileError, IsADirectoryError): ...


class _NotADirectory(FileError, NotADirectoryError): ...


_FILE_ERRORS: dict[int, type[FileError]] = {
    errno.ENOENT: _NotFound,
    errno.EACCES: _Permission,
    errno.EPERM: _Permission,
    errno.EISDIR: _IsADirectory,
    errno.ENOTDIR: _NotADirectory,
}


def file_error(number: int | None, reason: str, path: str) -> FileError:
    number = number or errno.EIO
    return _FILE_ERRORS.get(number, FileError)(number, reason, path)
