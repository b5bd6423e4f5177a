import time


def until(condition, timeout=90, pause=None):
    """The first true value that `condition` gives. By default it asks ever less often, since asking costs CPU too."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < timeout, f"still false after {timeout} s: {condition}"
        time.sleep(pause or min(0.05 + waited / 8, 0.4))
    return value
