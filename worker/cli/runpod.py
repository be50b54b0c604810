"""`llm-worker runpod`: take jobs from the queue, or run one."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from worker import settings
from worker.cli import SDK_OPTIONS
from worker.errors import StartupError
from worker.platforms import local_job, runpod


def run(load_settings: Callable[[], settings.Settings], options: argparse.Namespace) -> NoReturn:
    on_queue = settings.on_runpod_queue() and not options.rp_serve_api
    if options.test_input is not None or not (on_queue or options.rp_serve_api):
        local_job.run(options.test_input, load_settings)
    sdk_arguments = ["--rp_serve_api"] if options.rp_serve_api else []
    for option in SDK_OPTIONS:
        if value := getattr(options, option[2:]):
            sdk_arguments += [option, value]
    try:
        loaded = None
        loaded = load_settings()
        runpod.run(loaded, sdk_arguments)
    except StartupError as error:
        if error.permanent and on_queue:
            runpod.fail_jobs(error, loaded.failure_window if loaded else settings.failure_window())
        raise
