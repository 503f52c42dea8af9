import time

import psutil


def wait_until(condition, what, seconds=240, pause=0.1):
    """Returns the condition's first true value. The limit only guards against waiting for ever."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(pause)
    return value


def has_ended(process):
    """An orphan stays a zombie where process 1 reaps nobody, as in many containers."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
