import time


def wait_until(condition, what, seconds=240, pause=0.1):
    """Returns the condition's first true value. The limit only guards against waiting for ever."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(pause)
    return value
