"""A job never mixes units that the first release scored with units that today's method would score otherwise."""

import json
from pathlib import Path

import pyarrow as pa
import pytest

from muster_workers.data.parquet import from_parquet, to_parquet
from muster_workers.inference.planning import TaskPlan
from muster_workers.interfaces.commits import Commit
from muster_workers.kinds.evaluate.kind import UnitScores
from tests.support.images import IMAGES, image_table, opened
from tests.support.jobs import MODELS, numbers_table, scripted
from tests.workers.tasks.test_classification import on_its_side

MARK = 0.125
"""The score of every sample in an old unit, by which a result shows whether it reused one."""


def as_version_1(ranks, ended):
    """Rewrites the job's plan and units in the first release's form."""
    job = Path(ranks.store, "jobs", ended.id)
    plan = json.loads((job / "plan.json").read_text())
    old = TaskPlan(**{name: value for name, value in plan.items() if name not in ("scoring_version", "columns")})
    (job / "plan.json").write_text(old.model_dump_json())
    [units] = job.glob("units/*")
    for file in units.rename(job / "units" / old.sha256()).iterdir():
        commit = Commit[UnitScores].model_validate_json(file.read_text())
        rows = from_parquet(commit.partial.scores).drop_columns(["score", "_from_probabilities"])
        commit.partial.scores = to_parquet(rows.append_column("score", pa.repeat(MARK, len(rows))))
        file.write_text(commit.model_dump_json())


def reused(ended):
    assert ended.result["provenance"]["scoring_version"] == 2
    return [row["index"] for row in ended.rows("predictions.parquet") if row["score"] == MARK]


@pytest.mark.parametrize("how", ["retry", "later attempt"])
def test_old_units_of_images_are_kept_only_where_no_image_is_turned(ranks, tmp_path, cnn, how):
    params = cnn[0] | image_table(tmp_path, [*IMAGES[:3], on_its_side(opened()[3]), *IMAGES[4:6]])
    as_version_1(ranks, old := ranks.succeed("evaluate", **params))
    again = {"retry_of": old} if how == "retry" else {"job_id": old.id, "attempt": 2}
    assert reused(ranks.succeed("evaluate", **params, **again)) == [0, 1, 4, 5]


def test_old_units_are_not_kept_for_a_model_that_gives_probabilities(ranks, tmp_path):
    params = {"model": "python:nets:softmaxed", "code": str(MODELS)} | image_table(tmp_path, IMAGES[:2])
    as_version_1(ranks, old := ranks.succeed("evaluate", **params))
    assert reused(ranks.succeed("evaluate", **params, retry_of=old)) == []


def test_a_job_that_spans_the_upgrade_reads_its_texts_again_and_keeps_no_old_unit(ranks, tmp_path):
    params = scripted(numbers_table(tmp_path, 40))
    as_version_1(ranks, old := ranks.succeed("evaluate", **params))
    assert reused(ranks.succeed("evaluate", **params, retry_of=old)) == []
    numbers_table(tmp_path, 32)
    resumed = ranks.succeed("evaluate", **params, job_id=old.id, attempt=2)
    assert (reused(resumed), resumed.result["samples"]) == ([], 32)
