"""From a sound file to a waveform."""

import io
import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from prunery.errors import InputError
from pruning.data.files import rejecting_corrupt

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3")
_RATES = range(1000, 384_001)
_MOST_CHANNELS = 8


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray
    """Mono, from -1 to 1."""
    rate: int
    is_whole: bool

    def at(self, rate: int) -> np.ndarray:
        from scipy.signal import resample_poly

        return resample_poly(self.samples, rate, self.rate).astype(np.float32)


def read_sound(stream: IO[bytes], where: str, seconds: float) -> Sound:
    """At most `seconds` of it, so that no file can expand without limit."""
    # It loads libsndfile, which a machine that reads no sound need not have.
    import soundfile

    with rejecting_corrupt(where, soundfile.SoundFileError), soundfile.SoundFile(stream) as file:
        if file.channels > _MOST_CHANNELS:
            raise InputError("data_shape", f"{where} has {file.channels} channels.", "Save it as mono or stereo.")
        most = math.floor(seconds * _checked(file.samplerate, where))
        return _sound(file.read(most + 1, "float32", always_2d=True).mean(1), file.samplerate, where, most)


def holds_sound(cell: Any) -> bool:
    """Hugging Face stores a clip as the bytes of its file, or as samples with their rate."""
    if isinstance(cell, dict):
        return isinstance(cell.get("bytes"), bytes) or {"array", "sampling_rate"} <= cell.keys()
    return isinstance(cell, bytes)


def embedded_sound(cell: Any, where: str, seconds: float) -> Sound:
    if not holds_sound(cell):
        raise InputError("data_type", f"There is no sound on {where}.", "Store each clip's bytes, not only its path.")
    if isinstance(content := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
        return read_sound(io.BytesIO(content), f"The sound on {where}", seconds)
    with rejecting_corrupt(f"The sound on {where}", TypeError, ValueError):
        rate, samples = _checked(int(cell["sampling_rate"]), where), np.array(cell["array"], np.float32)
    if samples.ndim != 1:
        raise InputError("data_shape", f"The sound on {where} is not one list of samples.", "Save it as mono.")
    return _sound(samples, rate, f"The sound on {where}", math.floor(seconds * rate))


def _checked(rate: int, where: str) -> int:
    if rate not in _RATES:
        raise InputError("data_unreadable", f"{where} has a sampling rate of {rate} Hz.", "Save it at 16,000 Hz.")
    return rate


def _sound(samples: np.ndarray, rate: int, where: str, most: int) -> Sound:
    if not len(samples) or not np.isfinite(samples).all():
        fault = "NaN or infinity" if len(samples) else "no samples"
        raise InputError("data_unreadable", f"{where} holds {fault}.", "Remove it, or save it again.")
    return Sound(samples[:most], rate, len(samples) <= most)
