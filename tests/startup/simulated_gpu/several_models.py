"""Take a real start with EXTRA_MODELS up to each engine's fork, and print how things stand there.

An extra model then tells the main process that it has loaded, so that the main model goes on.
"""

import json
import os
import signal
from multiprocessing.process import BaseProcess

from tests.startup.simulated_gpu.to_the_fork import state
from worker.errors import StartupError
from worker.host import process
from worker.platforms import service
from worker.settings import Settings
from worker.startup import steps


def main():
    process.enter()
    stdout, main_pid = process.reserve_stdout(), os.getpid()
    launch, boot, own = BaseProcess.start, steps.boot, {}

    def watched_boot(settings, *given, after_step):
        def follow(step, result):
            own[step] = result
            after_step(step, result)

        own.update(name=settings.served_model_name[0], after_step=after_step)
        return boot(settings, *given, after_step=follow)

    def stop_at_the_engine(child):
        if "EngineCore" not in child.name:
            return launch(child)
        found = state(own["config"].config, child) | {"name": own["name"]}
        print(json.dumps(found), file=stdout, flush=True)
        if os.getpid() == main_pid:
            process.leave(0)
        own["after_step"]("engine", None)
        return signal.pause()

    steps.boot, BaseProcess.start = watched_boot, stop_at_the_engine
    try:
        service.start(Settings())
    except StartupError as error:
        process.leave(1, str(error))


if __name__ == "__main__":
    main()
