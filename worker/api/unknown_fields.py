"""Find the fields of a request that vLLM does not declare, at any depth. vLLM drops those."""

import collections.abc
import dataclasses
import functools
import typing
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pydantic

from worker.api import routes, validation
from worker.api.asgi import App

# Clients copy these keys from an answer into the next request's messages, or vLLM renames them.
_ECHOED = {"index", "parsed", "parsed_arguments", "reasoning_content", "provider_specific_fields"}
# These values ask for what happens anyway.
_HARMLESS = {
    "store": False,
    "best_of": 1,
    "num_beams": 1,
    "do_sample": True,
    "modalities": ["text"],
}
_HARMLESS |= {"service_tier": "auto", "return_documents": True}
_HARMLESS |= {"detail": "auto", "return_timestamps": False, "early_stopping": False}
# vLLM declares these, but never reads them.
_UNREAD = ("detail", "best_of", "early_stopping", "guided_decoding_backend")
_FREE_FORM = (Any, object, dict, collections.abc.Mapping)


class Shape:
    """The keys that an object may have, if it is one of the types that `annotations` name."""

    def __init__(self, annotations: Iterable[Any]) -> None:
        self._annotations = list(annotations)

    @functools.cached_property
    def fields(self) -> dict[str, "Shape"]:
        """The shape of each key's value. Empty if any key is allowed, as in a schema."""
        found = defaultdict(list)
        for kind in _alternatives(self._annotations):
            if kind in _FREE_FORM or not isinstance(kind, type):
                return {}
            if issubclass(kind, pydantic.BaseModel):
                for name, field in kind.model_fields.items():
                    found[field.alias or name].append(field.annotation)
            elif dataclasses.is_dataclass(kind) or hasattr(kind, "__required_keys__"):
                try:
                    hints = typing.get_type_hints(kind)
                except NameError:  # A type that its module imports only for type checkers.
                    hints = dict.fromkeys(kind.__annotations__, Any)
                for name, hint in hints.items():
                    found[name].append(hint)
        return {
            name: Shape(annotations) for name, annotations in found.items() if name not in _UNREAD
        }

    def unknown(self, value: object, prefix: str = "") -> Iterator[str]:
        """Yield the path of each undeclared key in `value`, unless its own value is empty."""
        if not self.fields:
            return
        if isinstance(value, list):
            for item in value:
                if isinstance(item, dict | list):
                    yield from self.unknown(item, prefix)
        elif isinstance(value, dict):
            for key, inner in value.items():
                if key in self.fields:
                    if isinstance(inner, dict | list):
                        yield from self.fields[key].unknown(inner, f"{prefix}{key}.")
                elif inner not in (None, "", [], {}, _HARMLESS.get(key)) and not (
                    prefix and key in _ECHOED
                ):
                    yield f"{prefix}{key}"


@functools.cache
def shape_of(app: App, path: str) -> Shape:
    """Return the shape of a route's body. It allows any key if the app does not declare one."""
    # vLLM passes the other fields of a batch on to each of its chats.
    paths = (path, routes.CHAT) if path == f"{routes.CHAT}/batch" else (path,)
    fields = (validation.body_field(app, one) for one in paths)
    return Shape(field.field_info.annotation for field in fields if field)


def _alternatives(annotations: Iterable[Any]) -> Iterator[Any]:
    """Yield the types in these annotations, looking inside unions, lists and aliases."""
    for annotation in annotations:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin in _FREE_FORM:
            yield dict
        elif origin is typing.Annotated:
            yield from _alternatives(arguments[:1])
        elif origin and origin is not typing.Literal:
            yield from _alternatives(one for one in arguments if one is not Ellipsis)
        elif hasattr(annotation, "__value__"):
            yield from _alternatives([annotation.__value__])
        elif not origin:
            yield annotation
