"""Time the steps of a start."""

import time

import psutil


class Phases:
    """Records how many seconds each phase of a start takes, from the start of the process."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.last_ended_at = time.time()
        # The process's age is the difference of two times that count from the machine's boot.
        started = psutil.Process().create_time() - psutil.boot_time()
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - started
        self._last = time.monotonic() - (age if 0 <= age < 60 else 0)

    def end(self, name: str) -> None:
        now = time.monotonic()
        self.seconds[name] = self.seconds.get(name, 0) + now - self._last
        self._last, self.last_ended_at = now, time.time()

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {seconds:.1f}" for name, seconds in self.seconds.items())
        return f"{sum(self.seconds.values()):.1f} s ({parts})"
