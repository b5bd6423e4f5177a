"""Error replies, as RFC 9457 has them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel

from muster.wire.base import Reply, suggestion
from muster.wire.redaction import redact

_MOST_FIELDS_NAMED = 20


class FieldError(Reply):
    field: str
    message: str


class Problem(Reply):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError] = []

    @classmethod
    def invalid(cls, errors: Sequence[FieldError]) -> "Problem":
        named = [
            FieldError(field=redact(each.field), message=redact(each.message)) for each in errors[:_MOST_FIELDS_NAMED]
        ]
        detail = "\n".join(f"{error.field}: {error.message}" for error in named)
        return cls(title="Unprocessable Content", status=422, detail=detail, errors=named)


def explain(errors: Iterable[Mapping[str, Any]], model: type[BaseModel] | None) -> list[FieldError]:
    """Reword pydantic's errors about `model`, adding the nearest right name or value."""
    explained = []
    for error, _ in zip(errors, range(_MOST_FIELDS_NAMED), strict=False):
        path = error["loc"]
        message = error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            message = "unknown field" + suggestion(str(path[-1]), _fields_at(model, path[:-1]))
        elif error["type"] in ("literal_error", "enum"):
            known = error["ctx"]["expected"].split("'")[1::2]
            message = f"unknown value {redact(repr(error['input'])):.80}" + suggestion(str(error["input"]), known)
        explained.append(FieldError(field=".".join(map(str, path)) or "body", message=message))
    return explained


def _fields_at(model: type[BaseModel] | None, path: Sequence[str | int]) -> list[str]:
    for step in path:
        if model and isinstance(step, str):
            model = _model_in(model.model_fields[step].annotation)
    return list(model.model_fields) if model else []


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
