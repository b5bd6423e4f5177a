"""The kinds of job. Each has a module here, with its params, its result and its `SPEC`."""

from muster.wire.specs import KindSpec, specs_in

KINDS: dict[str, KindSpec] = specs_in(__name__)
CONTROLLED_KINDS = tuple(name for name, spec in KINDS.items() if spec.runs_on == "controller")


def runs_a_program(kind: str) -> bool:
    """Return whether the kind's ranks each start a user's program. A later release's kind does not."""
    return kind in KINDS and KINDS[kind].runs_a_program


def is_preemptible(kind: str, asked: bool | None) -> bool:
    return kind in KINDS and KINDS[kind].preemptible if asked is None else asked
