"""The classes by which earlier releases started a worker."""

from worker.model.resolve import ModelFiles, find_model
from worker.settings import Settings


class Plan(ModelFiles):
    review = ModelFiles.check_tensors

    def __init__(self, settings: Settings, *, refresh: bool = False, must_merge: str = "") -> None:
        vars(self).update(vars(find_model(settings, refresh=refresh, must_merge=must_merge)))
