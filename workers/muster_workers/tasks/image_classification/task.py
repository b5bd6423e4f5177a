from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from muster.wire.tasks.image_classification import ImageArgs
from muster_workers.base.blocks import Block
from muster_workers.data.images.decoding import looks_as_stored
from muster_workers.interfaces.samples import Sample, as_image
from muster_workers.models.capabilities import Prepared
from muster_workers.tasks.classification import mistakes, report
from muster_workers.tasks.classification.metrics import CLASS_COUNT, TOP
from muster_workers.tasks.classification.task import CONVERTED, Classification


class ImageClassification(Classification):
    args: ImageArgs
    prepares_slowly = True

    @classmethod
    def model_options(cls, args: ImageArgs) -> dict[str, Any]:
        return {"image_size": args.image_size}

    def prepare(self, sample: Sample) -> object:
        return self.model.encode(as_image(sample.cells["input"], upright=self.args.upright))

    def preprocessing(self) -> dict[str, Any]:
        return self.model.facts.preprocessing | {"upright": self.args.upright}

    def show(self, worst: Sequence[mistakes.Mistake]) -> Iterator[Block]:
        self.context.rank.save_artifact("mistakes.csv", mistakes.as_csv(worst, with_texts=False))
        if worst:
            self.context.rank.save_artifact("mistakes.png", mistakes.as_grid(worst))
        return report.worst_images(worst)

    def carry_over(self, samples: Iterable[Sample], rows: pa.Table) -> pa.Table | None:
        """Version 1 neither turned nor scaled images, cast every tensor, and took probabilities for logits."""
        if self.model.facts.cast_kept_tensors:
            return None
        for place, sample in enumerate(samples):
            if not (isinstance(image := sample.cells["input"], bytes) and looks_as_stored(image)):
                return None
            if place == 0:
                [first] = self.model.classify([Prepared(sample.number, sample.name, self.prepare(sample))])
                if first.from_probabilities:
                    return None
        rows = rows.append_column(CONVERTED, pa.repeat(False, len(rows)))
        return rows if rows[CLASS_COUNT][0].as_py() > TOP else rows.drop_columns("label_rank")
