"""What a task may ask of a model. Texts and images go in and numbers come out, so a model need not be a torch module.

A task's spec names one `Capability`, and `Task.model` then follows its protocol here.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypedDict

import numpy as np
from PIL import Image

from muster_workers.data.cell_refs import Unreadable


class Prepared(NamedTuple):
    """A sample that is ready for the model."""

    number: int
    """The sample's index in the data."""
    name: str
    """The sample's name in error messages."""
    value: Any


class Part(NamedTuple):
    """The part of a long document that one unit scores."""

    number: int
    parts: int


WHOLE = Part(0, 1)


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What a result states about its model."""

    revision: str | None
    weights_sha256: str | None
    device: str
    versions: dict[str, str]
    weights_files: Sequence[str] = ()
    weights_key: str | None = None
    weights_prefix: str | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """A description of what is done to its inputs and outputs."""
    warnings: Sequence[str] = ()
    may_differ_between_ranks: bool = False
    """Whether the ranks may have different weights. If so, every rank has `weights_sha256`; otherwise only rank 0."""
    cast_kept_tensors: bool = False
    """Whether the cast to `dtype` kept some tensor that `module.to(dtype)` would have changed."""


class Model(Protocol):
    @property
    def facts(self) -> ModelFacts: ...


class Classified(NamedTuple):
    """A classifier's answers for one batch."""

    samples: list[Prepared]
    logits: np.ndarray
    """Finite float64 values, with a row for each sample and a column for each of two or more classes."""
    truncated: list[bool]
    from_probabilities: bool
    """Whether the model gave probabilities, which were converted."""


class Classifier(Model, Protocol):
    """The protocol of `CLASSIFY_IMAGES` and `CLASSIFY_TEXTS`."""

    @property
    def classes(self) -> list[str] | None:
        """The names of its classes, if it has any."""

    def encode(self, item: Image.Image | str | tuple[str, str]) -> object:
        """Return the value that `classify` takes for an image, a text or a pair of texts."""

    def classify(self, samples: Iterable[Prepared]) -> Iterator[Classified]:
        """Yield the answers in batches, in any order."""


class Embedded(NamedTuple):
    """An embedder's answers for one batch."""

    samples: list[Prepared]
    vectors: np.ndarray
    """Finite float32 values, with a row for each sample."""
    truncated: list[bool]


Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]


class TextEmbedder(Model, Protocol):
    """The protocol of `EMBED_TEXTS`."""

    @property
    def similarity(self) -> Similarity:
        """How its vectors are meant to be compared."""

    def prefix_for(self, use: Literal["query", "document", "any"], given: str | None) -> str:
        """Return the text to put before such an input: the given one, or else that of its own files."""

    def embed(self, samples: Iterable[Prepared], prefix: str) -> Iterator[Embedded]:
        """Yield the vectors in batches, in any order. Each sample's value is its text."""


class ImageEmbedder(Model, Protocol):
    """The protocol of `EMBED_IMAGES`."""

    def encode(self, item: Image.Image) -> object: ...

    def embed(self, samples: Iterable[Prepared]) -> Iterator[Embedded]:
        """Yield the vectors in batches. Each sample's value is from `encode`."""


class Span(NamedTuple):
    """The part of a context that best answers a question."""

    start: int
    end: int
    """Like `start`, it counts characters."""
    margin: float
    """How far its logits are above those for "no answer"."""
    score: float
    """The probability of its start times that of its end, within their window."""
    truncated: bool
    """Whether the end of the question was cut off."""


class AnswerExtractor(Model, Protocol):
    """The protocol of `EXTRACT_ANSWERS`."""

    def encode(self, question: str, context: str) -> object:
        """Return the value that `extract` takes. Raises `Unreadable`."""

    def extract(self, samples: Sequence[Prepared], most_tokens: int) -> list[Span]: ...


class TokenClassifier(Model, Protocol):
    """The protocol of `CLASSIFY_TOKENS`."""

    @property
    def classes(self) -> list[str]: ...

    def encode(self, words: Sequence[str]) -> object: ...

    def classify(self, samples: Sequence[Prepared]) -> list[list[int | None]]:
        """Return the class of each word of each sample, or None for a word that has no token."""


class Detections(NamedTuple):
    """What a detector finds in one image."""

    boxes: np.ndarray
    """A row of left, top, right and bottom for each object, in the image's pixels."""
    scores: np.ndarray
    classes: np.ndarray


class Detector(Model, Protocol):
    """The protocol of `DETECT_OBJECTS`."""

    @property
    def classes(self) -> list[str] | None: ...

    def encode(self, item: Image.Image) -> object: ...

    def detect(self, samples: Iterable[Prepared]) -> Iterator[tuple[Prepared, Detections]]:
        """Yield each sample with all its detections, however unlikely. No image is padded to another's size."""


class Transcriber(Model, Protocol):
    """The protocol of `TRANSCRIBE`."""

    @property
    def sampling_rate(self) -> int: ...

    def transcribe(self, samples: Iterable[Prepared], language: str | None) -> Iterator[tuple[Prepared, str]]:
        """Yield each sample with its text, in any order. Its value is one channel of float32, of any length."""


class Message(TypedDict):
    role: str
    content: str


Context = str | list[Message]
"""What a language model continues: a text as it is, or a chat that goes through the model's template."""


class Refused(Unreadable):
    """A server would not answer one request, as when it is too long, and would not if asked again."""


class Likelihoods(NamedTuple):
    """A language model's answer to one request."""

    values: list[float]
    """The log-likelihood in nats of each continuation, or that of the document."""
    tokens: int
    """The total number of tokens that were scored."""
    truncated: bool
    """Whether the beginning of the context was cut off."""
    is_greedy: Sequence[bool] = ()
    """For each continuation, whether each of its tokens was the likeliest."""
    prompt_tokens: int = 0
    """The tokens of the context and the continuation, summed over the continuations."""


class Windowing(NamedTuple):
    """How a document is cut for the model. Perplexities are comparable only under the same windowing."""

    window: int
    stride: int
    start_token: str


class LanguageModel(Model, Protocol):
    @property
    def has_chat_template(self) -> bool | None:
        """Whether it was tuned for chat, or None where that is unknown."""

    def prompt_text(self, context: Context) -> str:
        """Return the context exactly as the model gets it. Raises `Unreadable`."""

    def log_likelihoods(self, samples: Sequence[Prepared]) -> Sequence[Likelihoods | Refused]:
        """Answer each sample's request, which is its value. Give many at once, since they share what they can."""


class LogLikelihood(LanguageModel, Protocol):
    """The protocol of `LOG_LIKELIHOOD`."""

    @property
    def windowing(self) -> Windowing: ...

    def continuations_request(self, context: Context, continuations: Sequence[str]) -> object:
        """Return a request for each continuation's likelihood, right after the context. Raises `Unreadable`."""

    def document_request(self, text: str, part: Part = WHOLE) -> object:
        """Return a request for the likelihood of a text of any length, in which each token is scored once."""


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How one answer is generated."""

    max_new_tokens: int
    stop: Sequence[str] = ()
    think_end: str = ""
    """While the model reasons, a text in `stop` ends nothing."""
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    """With 0, sampling may take any token."""
    keeps_first_space: bool = False
    """Whether the answer continues its prompt's text. SentencePiece drops a space at the start of what it decodes."""
    seed: int = 0
    """Of this answer alone, so that it depends on neither its batch nor its rank. It is below 2**31."""


class Completion(NamedTuple):
    text: str
    """With any reasoning, and without the text that stopped it."""
    finish_reason: str | None
    """`stop`, or `length` if it was cut at `max_new_tokens`."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    truncated: bool = False
    """Whether the beginning of the context was cut off."""


class Generator(LanguageModel, Protocol):
    """The protocol of `GENERATE`. It has the three requests of lm-evaluation-harness, by that library's rules.

    Making a request raises `Unreadable` for a text that the model cannot take.
    """

    def generation_request(self, context: Context, decodings: Sequence[Decoding]) -> object:
        """Return a request for one answer to the context for each decoding."""

    def generate(self, samples: Sequence[Prepared]) -> Sequence[list[Completion] | Refused]:
        """Answer each sample's `generation_request`. Give many at once, since they share what they can."""

    def pair_request(self, context: str, continuation: str) -> object:
        """Return a request to `log_likelihoods` for one continuation. The context's trailing whitespace moves to it."""

    def rolling_request(self, text: str) -> object:
        """Return a request to `log_likelihoods` for a whole text, in windows that do not overlap."""


class TorchModule(Model, Protocol):
    """The protocol of `TORCH_MODULE`."""

    @property
    def module(self) -> Any:
        """The `nn.Module` in evaluation mode, on the rank's device. Its `preprocess` is its tokenizer or transform."""

    def running(self, sample: str) -> AbstractContextManager[None]:
        """Run a block without gradients, and report its errors as the model's on the batch with this sample."""
