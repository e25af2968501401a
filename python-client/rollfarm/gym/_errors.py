"""What an environment's own failure raises."""

from rollfarm._errors import Error


class EnvError(Error):
    """The environment raised an exception, or its process died. The farm is not at fault."""
