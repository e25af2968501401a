"""For tests that wait for a time limit: short waits on a quick machine, and right on a slow one."""

LONGEST_SECONDS = 130


def with_enough_time(attempt, seconds=0.5):
    """Calls `attempt(seconds)` with ever more time until it returns something truthy.

    An attempt returns nothing if its time ran out before it had got to what it tests.
    """
    while not (result := attempt(seconds)):
        seconds *= 4
        assert seconds < LONGEST_SECONDS, "no attempt got far enough"
    return result


def timed_out_after(printed, run):
    """The result of `run(timeout)`, which hangs once its stdout starts with `printed`."""

    def attempt(seconds):
        result = run(seconds)
        assert result.timed_out, result
        return [result] if result.stdout.startswith(printed) else None

    return with_enough_time(attempt)[0]
