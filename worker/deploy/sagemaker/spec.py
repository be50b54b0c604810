"""The description of the endpoint that `deploy` works from."""

import argparse
from dataclasses import dataclass


@dataclass(frozen=True)
class EndpointSpec:
    """The endpoint that the user asks for. A step that decides something returns a new spec.

    The fields are named after the options of `deploy sagemaker`, whose help explains them. None
    means that the option was left out and that no step has decided it yet.
    """

    name: str
    region: str | None
    image: str
    role: str
    variables: dict[str, str]  # The container's environment.
    model_data: str | None
    instance_type: str | None  # One type, or several by priority, separated by commas.
    cuda: float | None
    startup_timeout: int | None
    network_isolation: bool
    instances: int | None
    min_instances: int | None
    max_instances: int | None
    target_concurrency: float | None
    components: bool
    adapter: tuple[str, ...]  # One NAME=S3_URI for each --adapter.
    async_folder: str | None
    take_over: bool
    is_script: bool  # Selects the `programs.Program`.
    subnet: tuple[str, ...] = ()
    security_group: tuple[str, ...] = ()
    kms_key: str | None = None
    tag: tuple[str, ...] = ()  # One KEY=VALUE for each --tag.

    @property
    def instance_types(self) -> list[str]:
        names = (name.strip() for name in (self.instance_type or "").split(","))
        return list(dict.fromkeys(filter(None, names)))

    @property
    def tags(self) -> dict[str, str]:
        """The user's tags. An empty value removes a tag."""
        return dict(entry.partition("=")[::2] for entry in self.tag)


# The other commands have only a parsed command line, and callers of earlier releases pass one too.
# Both types use the same attribute names.
Options = EndpointSpec | argparse.Namespace
