"""The spec of `automatic-speech-recognition`."""

from typing import Literal

from muster.wire.base import Line, Request
from muster.wire.specs import Capability, Extra, MetricSpec, Role, TaskSpec
from muster.wire.uris import AUDIO_SUFFIXES

_OF_FILES = ("file_name", "path", "file", "filename", "audio_filepath", "audio_path", "wav_filename", "url", "input")


class SpeechArgs(Request):
    language: Line | None = None
    """What a multilingual Whisper is to hear, such as `en` or `german`. By default it guesses for each clip."""
    normalization: Literal["basic", "english", "none"] = "basic"
    """What is done to both texts before they are compared."""


SPEC = TaskSpec(
    name="automatic-speech-recognition",
    summary="Transcribes each clip, and counts the wrong words and characters.",
    capability=Capability.TRANSCRIBE,
    roles={
        "input": Role("audio", ("audio", *_OF_FILES, *(suffix[1:] for suffix in AUDIO_SUFFIXES))),
        "label": Role("text", ("text", "sentence", "transcription", "transcript", "label")),
    },
    metrics=dict.fromkeys(("wer", "cer"), MetricSpec("lower")),
    implementation="muster_workers.tasks.automatic_speech_recognition.task:SpeechRecognition",
    metrics_implementation="muster_workers.tasks.automatic_speech_recognition.metrics:ErrorRates",
    args=SpeechArgs,
    unscored_args={"language"},
    file_suffixes=AUDIO_SUFFIXES,
    extra=Extra("speech", ("soundfile", "jiwer")),
    examples={
        "evaluate Whisper on an audio folder": {
            "model": "hf:openai/whisper-small",
            "data": "s3://datasets/LibriSpeech/test-other/",
            "task_args": {"language": "en"},
        }
    },
)
