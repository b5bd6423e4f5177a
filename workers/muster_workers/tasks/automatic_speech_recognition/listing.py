"""Finds each row's clip."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from muster_workers.base.failures import BadInput
from muster_workers.data.records import Source
from muster_workers.data.schemes.registry import beside
from muster_workers.interfaces.listing import SampleLister
from muster_workers.interfaces.samples import Sample

_CLIPS = "clips/"
"""Common Voice's tables name their files from this folder."""


class ClipLister(SampleLister):
    _folder = ""

    def input_by_name(self, free: Sequence[str], source: Source) -> dict[str, int]:
        """Take the audio itself, where a table has its old path too."""
        return {"input": free.index("audio")} if "audio" in free else super().input_by_name(free, source)

    def describe(self, source: Source, positions: Mapping[str, int]) -> None:
        super().describe(source, positions)
        self._folder = ""
        if "client_id" in source.columns and isinstance(first := _first_cell(source, positions["input"]), str):
            with suppress(BadInput):
                self.inputs.version(beside(source.uri, _CLIPS + first))
                self._folder = _CLIPS

    def sample_of(self, number: int, name: str, cells: dict[str, Any], source: Source) -> Sample:
        if isinstance(cells["input"], str):
            cells["input"] = self._folder + cells["input"]
        elif isinstance(cells["input"], dict) and cells["input"].get("array") is not None:
            cells["input"].pop("path", None)  # It names a file on its maker's machine.
        return super().sample_of(number, name, cells, source)


def _first_cell(source: Source, position: int) -> Any:
    return next((cell for cells in source.small_cells([position]) for cell in cells), None)
