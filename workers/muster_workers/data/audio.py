"""Decodes a clip to one channel at the rate that a model wants."""

import io
import re
from fractions import Fraction
from typing import Any

import numpy as np
import soundfile
from scipy.signal import resample_poly

from muster_workers.data.cell_refs import Unreadable

LONGEST_S = 3600
_RATES = range(1000, 384_001)
_MOST_VALUES = 2**29
_OTHER_SIZE = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
_SIZE_OF_A_STREAM = 2**30


def decode_audio(cell: Any, rate: int) -> np.ndarray:
    """Return float32 samples, of a file's bytes or of Hugging Face's `{array, sampling_rate}`. Raises `Unreadable`."""
    try:
        if isinstance(cell, bytes):
            with soundfile.SoundFile(io.BytesIO(cell)) as file:
                _check_size(file.frames, file.channels, own_rate := file.samplerate)
                if _is_cut_short(file):
                    raise Unreadable("its file is cut short")
                audio = file.read(dtype="float32", always_2d=True).mean(axis=1)
        elif isinstance(cell, dict) and {"array", "sampling_rate"} <= cell.keys():
            channels, own_rate = np.atleast_2d(np.array(cell["array"], np.float32)), int(cell["sampling_rate"])
            channels = channels.T if len(channels) > channels.shape[1] else channels  # Libraries differ in the order.
            _check_size(channels.shape[1], len(channels), own_rate)
            audio = channels.mean(axis=0)
        else:
            raise Unreadable("it names no file")
    except soundfile.LibsndfileError as error:
        raise Unreadable(f"it is not a whole WAV, FLAC, MP3, Ogg or AIFF file ({error.error_string})") from None
    except (ValueError, TypeError):
        raise Unreadable("its audio is no list of numbers with a `sampling_rate`") from None
    if not len(audio) or not np.isfinite(audio).all():
        raise Unreadable("its audio is empty, or holds NaN")
    ratio = Fraction(rate, own_rate)
    return np.asarray(resample_poly(audio, ratio.numerator, ratio.denominator), np.float32)


def _is_cut_short(file: Any) -> bool:
    """libsndfile reads what there is of a WAV, and only notes it. A recorder that streams declares a huge size."""
    found = _OTHER_SIZE.search(file.extra_info)
    return bool(found and int(found[2]) < int(found[1]) < _SIZE_OF_A_STREAM)


def _check_size(frames: int, channels: int, rate: int) -> None:
    if rate not in _RATES:
        raise Unreadable(f"its sampling rate of {rate:,} is not from {_RATES[0]:,} to {_RATES[-1]:,}")
    if frames > LONGEST_S * rate or frames * channels > _MOST_VALUES:
        raise Unreadable(f"it is over a clip's limit of {LONGEST_S // 60} minutes and {_MOST_VALUES:,} values")
