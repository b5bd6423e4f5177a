"""Puts the system text and the shots before a sample's question."""

import hashlib
import json
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from muster.wire.prompts import Prompt
from muster_workers.interfaces.listing import Contents
from muster_workers.interfaces.samples import Sample
from muster_workers.models.capabilities import Context, Message
from muster_workers.tasks.prompting.cells import as_context, cells_for, filled

SHOTS = "shots"
"""The key under which the plan pins each shot's question and answer."""


def question_of(prompt: Prompt, sample: Sample) -> Context:
    """Return the sample's own part of its prompt. Raises `Unreadable`."""
    if prompt.template:
        return filled(prompt.template, cells_for("template", sample.cells))
    return as_context(sample.cells["input"])


def question_cells(sample: Sample) -> list[Any]:
    return [sample.cells.get("input"), *cells_for("template", sample.cells).values()]


def content_of(use: str, sample: Sample, *, but: Any = None) -> Any:
    """Return what a template reads of the sample, in a form that a reworded template leaves as it is."""
    cells = [cell for _, cell in sorted(cells_for(use, sample.cells).items()) if but is None or cell != but]
    return cells[0] if len(cells) == 1 else cells


class Prompter:
    def __init__(self, prompt: Prompt | None, contents: Contents) -> None:
        self.prompt = prompt or Prompt()
        self._shots: list[tuple[Context, str]] = contents.pinned.get(SHOTS, [])

    def context(self, question: Context) -> Context:
        """Return the whole prompt. It is a chat if `chat` says so, or if the data holds messages."""
        if self.prompt.chat or any(isinstance(each, list) for each in (question, *(own for own, _ in self._shots))):
            return list(self._messages(_as_messages(question)))
        shots = (f"{own}{separator(str(own), answer)}{answer}" for own, answer in self._shots)
        return "\n\n".join([*filter(None, [self.prompt.system]), *shots, str(question)])

    def settings(self) -> dict[str, Any]:
        """Return what `provenance.prompting` says of the prompt."""
        given = self.prompt.model_dump(exclude={"shots_data", "shots_split"})
        if self._shots:
            given["shots_sha256"] = hashlib.sha256(json.dumps(self._shots).encode()).hexdigest()
        return {f"prompt.{name}": value for name, value in given.items() if value}

    def _messages(self, question: list[Message]) -> Iterator[Message]:
        own_system = list(takewhile(_is_system, question))
        if texts := [*filter(None, [self.prompt.system]), *(each["content"] for each in own_system)]:
            yield Message(role="system", content="\n\n".join(texts))  # Most templates take only one.
        for own, answer in self._shots:
            yield from (each for each in _as_messages(own) if not _is_system(each))
            yield Message(role="assistant", content=answer)
        yield from question[len(own_system) :]


def separator(question: str, answer: str) -> str:
    """Return the space between the two, unless one of them brings its own."""
    return "" if not question or question[-1].isspace() or answer[:1].isspace() else " "


def _as_messages(context: Context) -> list[Message]:
    return [Message(role="user", content=context)] if isinstance(context, str) else context


def _is_system(message: Message) -> bool:
    return message["role"] == "system"
