"""Search and the leaderboard, on both databases."""

import sqlalchemy as sa

from muster.wire.jobs import JobError
from muster_service.store import deletions, endings, leaderboard, records, schema
from muster_service.store.search import Filters
from tests.support.evaluation_results import a_result
from tests.support.scored_jobs import PARAMS, finish

GENERATION = {"task": "text-generation"}
JUDGE = {"model": "openai:j", "template": "{output}", "endpoint": {"url": "https://a.example/v1"}}


def scored(store, metrics, params=None, error=None, result=None, **fields):
    job_id = store.add(kind="evaluate", params=PARAMS | (params or {}), **fields)
    return finish(store, job_id, a_result(metrics=metrics, **result or {}), error=error)


def tables(store, metric=None, limit=20, **filters):
    found, cursor = [], None
    while True:
        page = store.do(leaderboard.page, Filters(**filters), metric, limit, cursor)
        found += page.tables
        if not (cursor := page.next_cursor and int(page.next_cursor)):
            return found


def ids_in(found):
    return [[row.job for row in table.rows] for table in found]


def test_jobs_are_ranked_in_the_metrics_direction_and_show_what_differs(store):
    missed = JobError(code="check_failed", message="")
    a = scored(store, {"accuracy": 0.7, "log_loss": 0.2}, labels={"team": "x"}, name="First")
    b = scored(store, {"accuracy": 0.9, "log_loss": 0.3}, {"dtype": "float16"}, missed, owner="b")
    c = scored(store, {"accuracy": 0.7, "log_loss": None}, {"limit": 20}, result={"weights_sha256": "y"})
    d = scored(store, {"accuracy": 0.1, "log_loss": 0.1}, {"model": "hf:c/d"}, result={"preprocessing": {"size": 1}})
    [table] = tables(store)
    assert (table.metric, table.better, table.total, table.data) == ("accuracy", "higher", 4, "/data.csv")
    assert [(row.rank, row.job, row.state, row.differences) for row in table.rows] == [
        (1, b, "failed", {"dtype": "float16"}),
        (2, c, "succeeded", {"dtype": "float32", "weights_sha256": "y"}),
        (2, a, "succeeded", {"dtype": "float32", "weights_sha256": "x"}),
        (4, d, "succeeded", {"dtype": "float32"}),
    ]
    assert ids_in(tables(store, "log_loss") + tables(store, "log_loss:higher", 2) + tables(store, "wer")) == [
        [d, a, b],
        [b, a],
    ]
    filters = [{"owner": "b"}, {"labels": [("team", "x")]}, {"q": "C/D"}, {"q": "first", "owner": "b"}, {"parent": a}]
    assert [ids_in(tables(store, **each)) for each in filters] == [[[b]], [[a]], [[d]], [], []]
    store.do(deletions.delete, b)
    assert ids_in(tables(store, limit=1)) == [[c]]


def test_jobs_that_saw_other_data_or_were_scored_otherwise_never_share_a_table(store):
    def language(**own):
        counts = dict.fromkeys(["documents", "tokens", "words", "bytes"], 1)
        return {"task": "language-modeling"}, {
            "language_modeling": {"unit": "row", "window": 8, "stride": 8, "start_token": ""} | counts | own
        }

    def custom(**own):
        return {"task": "custom", "code": "/a.py", "entrypoint": "a:b"} | own

    def shots(path):
        return {"task": "multiple-choice", "prompt": {"shots": 5, "shots_data": path}}

    groups = [
        [({}, {}), ({"data": "/a copy.csv", "batch_size": 1, "label_map": {"0": "no"}, "slices": ["a"]}, {})],
        [({}, {"data_sha256": "other"})],
        [({}, {"scoring_version": 2})],
        [({"task": "multiple-choice"}, {}), ({"task": "multiple-choice", "prompt": {"chat": True, "shots": 0}}, {})],
        [({"task": "multiple-choice", "prompt": {"shots": 5, "shots_data": "/shots"}}, {})],
        [(GENERATION, {}), (GENERATION | {"task_args": {"metrics": ["f1"], "run_timeout_s": 10}}, {})],
        [(GENERATION | {"task_args": {"extract": "a+"}}, {})],
        [
            (GENERATION | {"task_args": {"judge": JUDGE | each}}, {})
            for each in ({}, {"endpoint": {"url": "https://b.example/v1"}})
        ],
        [(GENERATION | {"task_args": {"judge": JUDGE | {"model": "openai:k"}}}, {})],
        [language(), language(start_token="<s>")],
        [language(stride=4)],
        [(custom(), {})],
        [(custom(), {"code_sha256": "edited"})],
        [(custom(task_args={"threshold": 1}), {})],
        [(custom(env={"THRESHOLD": "0.1", "HF_TOKEN": token}), {}) for token in ("one", "another")],
        [(custom(env={"THRESHOLD": "0.9"}), {})],
        [(GENERATION, {"prompting": {"judge.revision": "new"}})],
        [(shots(path), {"prompting": {"prompt.shots_sha256": "same"}}) for path in ("/shots", "/a copy")],
        [(shots("/shots"), {"prompting": {"prompt.shots_sha256": "edited"}})],
        [(custom(), {"directions": {"f1": "lower"}})],
    ]
    made = [{scored(store, {"f1": 0.5}, params, result=result) for params, result in group} for group in groups]
    assert list(map(set, ids_in(tables(store)))) == made[::-1]
    assert tables(store)[13].scoring == {"scoring_version": 1, "task_args.extract": "a+"}
    assert "0.9" not in str(tables(store)[4].scoring)


def test_perplexities_of_other_tokens_are_apart_and_a_metric_without_a_direction_is_not_ranked(store):
    metrics = [{"token_perplexity": 9, "bits_per_byte": bits, "tokens": tokens} for bits, tokens in [(1, 50), (2, 60)]]
    a, b = (scored(store, each, {"task": "language-modeling"}) for each in metrics)
    assert (ids_in(tables(store)), ids_in(tables(store, "token_perplexity"))) == ([[a, b]], [[b], [a]])
    assert [[row.rank for row in tables(store, name)[0].rows] for name in ("tokens", "tokens:lower")] == [
        [None] * 2,
        [1, 2],
    ]


def test_a_search_finds_a_name_a_model_data_and_an_entrypoint_and_no_secret(store):
    named = store.add(name="Große 100%_Probe")
    evaluation = store.add(kind="evaluate", params=PARAMS | {"data": "https://x.example/Rows.csv?token=Zr2Lm9Vb4"})
    program = store.add(kind="run", params={"code": "/src", "entrypoint": "pkg.Train:main", "kwargs": {"a": "hidden"}})
    swept = store.add(
        kind="sweep", params={"job": {"kind": "analyze"}, "matrix": {"params.model": ["hf:a/b", "timm:vit"]}}
    )
    expected = {"GROSSE": [named], "%_": [named], "_": [named], "rows.CSV": [evaluation], "train:": [program]}
    expected |= {"hf:a/": [swept, evaluation], "vit": [swept], "Zr2L": [], "hidden": [], "\\": [], "'": []}
    assert {q: [job.id for job in store.do(records.page, Filters(q=q), limit=9).jobs] for q in expected} == expected
    first = store.do(records.page, Filters(q="hf:"), limit=1)
    assert store.do(records.page, Filters(q="hf:"), limit=1, cursor=int(first.next_cursor)).jobs[0].id == evaluation


def test_what_an_earlier_release_added_or_ended_is_indexed_once(store):
    def as_that_release(statement):
        store.do(lambda connection: connection.execute(statement))

    both, ended_by_it = scored(store, {"accuracy": 1}), scored(store, {"accuracy": 0.5})
    added_by_it, waiting = store.add(kind="evaluate", params=PARAMS), store.add(kind="evaluate", params=PARAMS)
    as_that_release(schema.jobs.update().values(end_is_indexed=sa.case((schema.jobs.c.id == ended_by_it, sa.false()))))
    for statement in (
        schema.scores.delete(),
        schema.evaluations.delete(),
        schema.search_texts.delete().where(schema.search_texts.c.job != 2),
    ):
        as_that_release(statement)
    finish(store, added_by_it, a_result(metrics={"accuracy": 0}))
    assert (tables(store), store.do(endings.any_to_index)) == ([], True)
    store.do(endings.index_earlier_jobs), store.do(endings.index_earlier_jobs)
    assert (ids_in(tables(store)), store.do(endings.any_to_index)) == ([[both, ended_by_it, added_by_it]], False)
    assert store.do(records.page, Filters(q="hf:a/b"), limit=9).jobs[0].id == waiting
