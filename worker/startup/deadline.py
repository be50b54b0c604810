"""Enforce STARTUP_TIMEOUT. vLLM would wait for its engine for ever, and a hung load costs money."""

import time
from dataclasses import dataclass, field

from worker.errors import HostError
from worker.settings import Settings

_DEFAULT_SECONDS = 3600


@dataclass(frozen=True)
class Deadline:
    """The time limit for loading the engine, counted from when this object is made."""

    settings: Settings
    began: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> int:
        return self.settings.startup_timeout or _DEFAULT_SECONDS

    def left(self) -> float:
        return max(self.began + self.seconds - time.monotonic(), 0)

    def missed(self, activity: str) -> HostError:
        name = self.settings.variable("startup_timeout")
        remedy = f"Raise {name} if the model needs longer; else another host may work."
        return HostError(f"{activity} after {self.seconds} s.", remedy)
