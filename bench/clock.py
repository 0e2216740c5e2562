"""Timing a call."""

import time

# Long enough for many repeats of a short call, so that the best of them is steady.
REPEAT_SECONDS = 1.0


def timed(call):
    """The milliseconds that `call()` takes, and its result."""
    start = time.perf_counter()
    result = call()
    return 1e3 * (time.perf_counter() - start), result


def best_ms(call, seconds=REPEAT_SECONDS):
    """The best of as many runs as start within these `seconds`."""
    times = []
    while sum(times) < 1e3 * seconds:
        times.append(timed(call)[0])
    return min(times)


def best_ms_in_turns(calls, seconds):
    """The best time of each call. They take turns for these `seconds`, so that a busy moment hits all."""
    end, turns = time.perf_counter() + seconds, []
    while not turns or time.perf_counter() < end:
        # Twice each: a call that leaves gigabytes to free slows the one after it.
        turns.append([min(timed(call)[0], timed(call)[0]) for call in calls])
    return [min(times) for times in zip(*turns, strict=True)]
