"""The parts of a report that `evaluate` and `predict` share."""

import json
from collections.abc import Iterator

from pydantic import JsonValue

from muster.wire.kinds.evaluate import EvaluateResult
from muster.wire.kinds.predict import PredictResult
from muster_workers.base.blocks import Block, Table
from muster_workers.base.numbers import exact, short
from muster_workers.profiling import report as profile


def counts(result: EvaluateResult | PredictResult) -> dict[str, str]:
    lost = {"Skipped": result.skipped, "Cut short": result.truncated, "Not downloaded": result.missing_from_source}
    figures = {"Samples": exact(result.samples), "Samples a second": short(result.samples_per_s)}
    return figures | {name: exact(count) for name, count in lost.items() if count}


def origin_of(result: EvaluateResult | PredictResult) -> Iterator[Block]:
    yield from profile.report(result.communication)
    origin = result.provenance.model_dump(exclude_none=True, exclude={"preprocessing", "prompting"})
    origin["predictions_sha256"] = result.predictions_sha256
    origin["versions"] = ", ".join(map(" ".join, result.provenance.versions.items()))
    preprocessing = result.provenance.preprocessing or {}
    yield Table("Columns read", [(role, _spelt(names)) for role, names in result.columns.items()])
    yield Table("Preprocessing", [(name, _spelt(setting)) for name, setting in preprocessing.items()])
    yield Table("Prompting", [(name, _as_json(value)) for name, value in (result.provenance.prompting or {}).items()])
    yield Table("Provenance", [(name, _spelt(value)) for name, value in origin.items() if value != []])


def _as_json(setting: JsonValue) -> str:
    """Spell a setting so that its line breaks and spaces can be seen."""
    return json.dumps(setting, ensure_ascii=False)


def _spelt(setting: JsonValue | list[str]) -> str:
    match setting:
        case None:
            return "none"
        case str() if not setting or setting != setting.strip():
            return _as_json(setting)
        case bool():
            return "yes" if setting else "no"
        case list():
            return ", ".join(map(_spelt, setting))
        case dict():
            return ", ".join(f"{name} {_spelt(item)}" for name, item in setting.items())
        case _:
            return exact(setting)
