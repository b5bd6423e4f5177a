"""The bases of all wire types."""

import codecs
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, WrapValidator


class Request(BaseModel):
    """A message to the service, which refuses fields that it does not know."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Reply(BaseModel):
    """A message from the service. A newer service may add fields, so unknown ones are ignored."""

    model_config = ConfigDict(extra="ignore", use_attribute_docstrings=True)


class Page(Reply):
    """Part of a listing."""

    next_cursor: str | None


class Params(Request):
    """The `params` of one kind of job."""

    def most_useful_workers(self) -> int | None:
        """Return how many workers can help, if that is limited. It bounds the service's choice of resources."""
        return None

    def wants_gpu(self) -> bool:
        return False

    def uris(self) -> dict[str, str]:
        """Return the URIs that the job reads or writes, by param."""
        return {}

    def named_jobs(self) -> dict[str, bool]:
        """Return the jobs that it names otherwise than for their files, each with whether that job must succeed."""
        return {}

    def runs_user_code(self) -> bool:
        """Return whether the job runs a user's code, and so needs the `code` scope."""
        return False

    def why_it_runs_code(self) -> str:
        """Return the reason for `runs_user_code`, where a user may not expect it."""
        return ""

    def environment(self) -> tuple[dict[str, str], list[str]]:
        """Return the variables and the pip requirements of a user's code."""
        return {}, []

    def entry_files(self) -> list[str]:
        """Return the paths within `code` at which its entrypoint may lie."""
        return []

    def libraries(self) -> tuple[str, ...]:
        """Return the libraries that the job's executors will import, so that a node can do it once for all ranks."""
        return ()

    def fixed_workers(self) -> int | None:
        """Return the only number of workers that the params allow, if there is just one."""
        return None

    def feeds_gpu_from_cpus(self) -> bool:
        """Return whether CPUs prepare the inputs, so that a rank with a GPU should get several."""
        return False

    def advice_on_memory(self) -> str:
        return "try a larger `memory_gb_per_worker`"


class Result(Reply):
    """The `result` of one kind of job, which is also stored as `result.json`."""

    format_version: int = 1


def added_field(default: Any, **constraints: Any) -> Any:
    """Declare a field that the first release lacks. It is left out of stored JSON while it has its default.

    So plans keep their hashes, and an older release can still run the job after a rollback.
    """
    return Field(default, exclude_if=lambda value: value == default, **constraints)


def text_or_other(text: Any, other: Any) -> WrapValidator:
    """Validate a union by the member that the value's type chooses. pydantic would report on both, by inner names."""
    of_text, of_other = TypeAdapter(text), TypeAdapter(other)
    return WrapValidator(lambda value, _: (of_text if isinstance(value, str) else of_other).validate_python(value))


def printable(text: str) -> str:
    if any(ord(character) < 32 or 127 <= ord(character) < 160 for character in text):
        raise ValueError("must not hold control characters")
    return text


Line = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(printable)]
"""Short text that is safe to show in a terminal or a header."""


ColumnNames = Annotated[list[Line], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]
"""One may be given without the list."""


def _is_encoding(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)  # which refuses codecs that are not for text, such as zlib
    except (LookupError, ValueError):
        raise ValueError("is no known text encoding; write it like cp1250, iso-8859-9 or shift_jis") from None
    return name


Encoding = Annotated[Line, AfterValidator(_is_encoding)]
"""The name of a text encoding, as Python knows it."""

Interval = tuple[float, float]

Document = Literal["file", "paragraph", "line"]
"""What one sample of a plain text file is."""


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Return the end of an error message: the nearest known name, or all of them if they are few."""
    names = {name.casefold(): name for name in known}
    if nearest := get_close_matches(wrong[:256].casefold(), names, n=1):
        return f"; did you mean {names[nearest[0]]!r}?"
    if 0 < len(names) <= 20:
        return f"; choose from {', '.join(map(repr, names.values()))}"
    return ""
