import time


def wait_until(condition, seconds=30, explain=str):
    """Poll until `condition` gives something true, and return that."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"still false after {seconds}s {explain()}"
        time.sleep(0.01)
    return value


def wait_for_state(handle, state, seconds=30):
    wait_until(lambda: handle.info().state == state, seconds, lambda: f"wanted {state}, got {handle.info().state}")
    return handle.info()
