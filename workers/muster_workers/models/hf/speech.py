"""Transcribes speech, with a CTC model such as wav2vec 2.0 or with an encoder-decoder such as Whisper."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from muster_workers.base.failures import BadInput
from muster_workers.base.iterators import batched
from muster_workers.models.capabilities import Prepared
from muster_workers.models.pytorch import onednn
from muster_workers.models.pytorch.loaded import LoadedModel
from muster_workers.models.pytorch.runner import Runner

_SHORTEST_S = 0.1  # The convolutions need a few frames.
_WINDOW_S, _MARGIN_S = 40, 4


def transcriber(module: Any, processor: Any) -> LoadedModel:
    onednn.use_for_linear_layers(module)
    decoding = "greedy" if module.config.is_encoder_decoder else "greedy CTC"
    record = {"channels": "mean", "sampling_rate": processor.feature_extractor.sampling_rate, "decoding": decoding}
    return LoadedModel(module, processor, preprocessing=record)


class SpeechRunner(Runner[LoadedModel]):
    """Padding changes what many of these models hear, so only Whisper, which always pads, gets batches."""

    @property
    def sampling_rate(self) -> int:
        return int(self._extractor.sampling_rate)

    def transcribe(self, samples: Iterable[Prepared], language: str | None) -> Iterator[tuple[Prepared, str]]:
        settings, most = self._generation(language), self._options.batch_size if self._is_whisper else 1
        for is_long, run in groupby(samples, lambda each: self._is_long_for_whisper(each.value)):
            for batch in batched(run, 1 if is_long else most):
                with self.running(batch[0].name):
                    if self._module.config.is_encoder_decoder:
                        texts = self._generated(batch, settings, is_long=is_long)
                    else:
                        texts = [self._aligned(batch[0])]
                yield from ((each._replace(value=None), text.strip()) for each, text in zip(batch, texts, strict=True))

    @property
    def _module(self) -> Any:
        return self._loaded.module

    @property
    def _extractor(self) -> Any:
        return self._loaded.preprocess.feature_extractor

    @property
    def _is_whisper(self) -> bool:
        return bool(self._module.config.model_type == "whisper")

    def _is_long_for_whisper(self, audio: np.ndarray) -> bool:
        return self._is_whisper and len(audio) > self._extractor.n_samples

    def _generation(self, language: str | None) -> dict[str, Any]:
        if self._is_whisper and getattr(self._module.generation_config, "is_multilingual", False):
            return {"task": "transcribe", "language": language}
        if language and not (self._is_whisper and language.lower() in ("en", "english")):
            raise BadInput(f"{self._name} cannot be told a language; leave `task_args.language` out")
        return {}

    def _inputs(self, clips: Sequence[np.ndarray], **options: Any) -> dict[str, torch.Tensor]:
        fewest = round(_SHORTEST_S * self.sampling_rate)
        clips = [np.pad(each, (0, max(fewest - len(each), 0))) for each in clips]
        made = self._extractor(clips, sampling_rate=self.sampling_rate, return_tensors="pt", **options)
        return {name: self._loaded.on_device(each) for name, each in made.items()}

    def _generated(self, batch: Sequence[Prepared], settings: dict[str, Any], *, is_long: bool) -> list[str]:
        """Whisper goes through a long clip in order, and starts each window where its last timestamp was."""
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = self._inputs([each.value for each in batch], return_attention_mask=True, **whole)

        def watch(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            self._options.meter.beat()
            for row in logits.isnan().any(dim=1).nonzero()[:1]:
                self._refuse_non_finite(batch[row].name)
            return logits

        settings = settings | ({"return_timestamps": True} if is_long else {})
        if not self._is_whisper:  # Others would stop at transformers' default of 20 tokens.
            config = self._module.config.get_text_config(decoder=True)
            settings["max_length"] = getattr(config, "max_target_positions", None) or config.max_position_embeddings
        tokens = self._module.generate(**inputs, **settings, do_sample=False, num_beams=1, logits_processor=[watch])
        return list(self._loaded.preprocess.tokenizer.batch_decode(tokens.cpu(), skip_special_tokens=True))

    def _aligned(self, sample: Prepared) -> str:
        """Decode each frame's likeliest token. A long clip's windows lose the frames in their margins."""
        audio, tokens = sample.value, []
        for window, kept in ctc_windows(len(audio), _WINDOW_S * self.sampling_rate, _MARGIN_S * self.sampling_rate):
            logits = self._module(**self._inputs([audio[window.start : window.stop]])).logits[0]
            if not logits.isfinite().all():
                self._refuse_non_finite(sample.name)
            first, last = (round((each - window.start) * len(logits) / len(window)) for each in (kept.start, kept.stop))
            tokens += logits[first:last].argmax(dim=1).tolist()
            self._options.meter.beat()
        return str(self._loaded.preprocess.tokenizer.decode(tokens))


def ctc_windows(length: int, window: int, margin: int) -> Iterator[tuple[range, range]]:
    """Yield each window of a clip, with the part of it that counts. Those parts cover the clip exactly once."""
    start = done = 0
    while done < length:
        stop = min(start + window, length)
        yield range(start, stop), range(done, done := stop if stop == length else stop - margin)
        start = done - margin
