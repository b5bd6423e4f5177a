"""How often the intervals of error rates, entities, correlations and mean average precision hold the truth.

The truth is the metric of a made-up population of 40,000 samples. Model B is a little better than A.
"""

import sys
from collections import defaultdict

import numpy as np
import pyarrow as pa

from benchmarks.interval_coverage import TARGET, chosen, judged, print_table
from benchmarks.measuring import meets
from benchmarks.populations import metrics_of
from muster_workers.metrics.intervals import RESAMPLES, difference, estimate
from muster_workers.tasks.object_detection.metrics import MATCHES, ORDER, THRESHOLDS, TRUTHS

ROWS, SIZES = 40_000, (20, 100, 1000)


def clips(rng):
    """Most clips have few errors, and one in a hundred is garbled."""
    words = rng.lognormal(2.7, 0.6, ROWS).astype(int) + 1
    rates = np.where(rng.random(ROWS) < 0.01, 0.9, rng.beta(0.6, 9, ROWS))
    errors = rng.binomial(words, rates)
    for own in (errors, rng.binomial(errors, 0.8) + rng.binomial(words, 0.005)):
        yield pa.table({"words": words, "word_errors": own, "characters": words, "character_errors": own})


def sentences(rng):
    """Most sentences have no entity."""
    labelled = rng.negative_binomial(0.5, 0.5, ROWS)
    right, wrong = rng.binomial(labelled, 0.8), rng.poisson(0.03 + 0.1 * labelled)
    for own in (right, rng.binomial(right, 0.98) + rng.binomial(labelled - right, 0.3)):
        yield pa.table({"right_entities": own, "predicted_entities": own + wrong, "labelled_entities": labelled})


def pairs(rng):
    alike, noise, other = rng.normal(size=(3, ROWS))
    for own in (noise, 0.8 * noise + 0.3 * other):
        yield pa.table(
            {"label": np.clip(2.5 + 1.5 * alike, 0, 5).round(1), "prediction": np.tanh(1 + 0.5 * alike + 0.3 * own)}
        )


def images(rng, categories):
    """The categories follow Zipf's law, and the rare ones are harder. Most detections are unsure and wrong."""
    shares = 1 / np.arange(1, categories + 1)
    shares, tables = shares / shares.sum(), ([], [])
    for _ in range(ROWS):
        truths = rng.choice(categories, rng.integers(1, 4), p=shares).repeat(rng.integers(1, 4))
        ease = rng.normal(1 - truths / categories)
        wrong = [(int(each), rng.normal(-1), 0) for each in rng.choice(categories, 6, p=shares)]
        for rows, gain in zip(tables, (0, 0.2), strict=True):
            own = ease + gain + rng.normal(0, 0.3, len(truths))
            reached = np.clip(4 * (own + 1), 0, THRESHOLDS).astype(int)
            found = [*zip(truths.tolist(), own, 2**reached - 1, strict=True), *wrong]
            matches = [
                {"class": index, "score": score, "hits": int(hits), "ignored": 0} for index, score, hits in found
            ]
            rows.append({MATCHES: matches, TRUTHS: truths.tolist(), ORDER: 0})
    return map(pa.Table.from_pylist, tables)


POPULATIONS = {
    "clips, 1% of them garbled": ("automatic-speech-recognition", ["wer"], clips, 1000),
    "sentences, 70% without an entity": ("token-classification", ["precision", "recall", "f1"], sentences, 1000),
    "pairs with tied scores": ("sentence-similarity", ["spearman", "pearson"], pairs, 500),
    "images, 3 categories": ("object-detection", ["map"], lambda rng: images(rng, 3), 200),
    "images, 20 categories by Zipf's law": ("object-detection", ["map"], lambda rng: images(rng, 20), 100),
}


def rows_of(title, task, names, make, repeats):
    tables, rows = list(make(rng := np.random.default_rng(0))), defaultdict(list)
    a, b = (metrics_of(task, table) for table in tables)
    for samples in SIZES:
        draws = (rng.integers(ROWS, size=samples) for _ in range(repeats))
        drawn = [[metrics_of(task, table.take(draw)) for table in tables] for draw in draws]
        for name in names:
            single = [estimate(own[name], samples, 0, RESAMPLES) for own, _ in drawn]
            rows[f"`{name}`: {title}"].append(judged(single, a[name].value))
            gaps = [difference(own[name], other[name]) for own, other in drawn]
            rows[f"`{name}`, a difference: {title}"].append(judged(gaps, b[name].value - a[name].value))
    return rows


def main():
    rows = {name: cells for title, each in chosen(POPULATIONS) for name, cells in rows_of(title, *each).items()}
    cells = print_table("Metric", SIZES, rows)
    return meets(f"the lowest coverage of {len(cells)} cells", min(cell.coverage for cell in cells), least=TARGET)


if __name__ == "__main__":
    sys.exit(not main())
