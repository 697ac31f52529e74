"""Reads a recording, and computes its log-mel spectrogram."""

import io
import math
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import IO, cast

import numpy as np
import soundfile

from tpuexp import UnusableValue
from tpuexp.typing import Array

_WINDOW_SECONDS = 0.025
_FLOOR = 1e-7  # 70 dB below the peak.


def spectrogram(value: object, rate: int, bands: int, seconds: float, frame_rate: int) -> Array:
    """Return frames by bands, for a path, a file's bytes, or samples that are at `rate`."""
    samples = _read_samples(value, rate, seconds)
    window, hop = round(_WINDOW_SECONDS * rate), rate // frame_rate
    padded = np.pad(samples - samples.mean(), (window // 2, window - window // 2))
    frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop]
    size = 2 ** math.ceil(math.log2(2 * window))
    power = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1], size)) ** 2
    mel = power @ _mel_filters(rate, size, bands)
    # The power is relative to its own peak, so that the microphone's gain does not matter.
    return np.asarray(np.log(mel / max(mel.max(), 1e-20) + _FLOOR))


def header_of(value: object) -> tuple[int, float] | None:
    """Return a recording's sample rate and its length in seconds, if it can be read."""
    try:
        with _open(value) as file:
            header = soundfile.info(file)
            return int(header.samplerate), float(header.duration)
    except (OSError, soundfile.SoundFileError):
        return None


def _read_samples(value: object, rate: int, seconds: float) -> Array:
    if isinstance(value, list | np.ndarray):
        samples, own_rate = np.asarray(value, np.float64)[: math.ceil(seconds * rate)], rate
    else:
        try:
            with _open(value) as file, soundfile.SoundFile(file) as sound:
                own_rate = sound.samplerate
                samples = sound.read(math.ceil(seconds * own_rate))
        except OSError as error:
            raise UnusableValue(f"it cannot be read ({error.strerror})") from error
        except soundfile.SoundFileError as error:
            raise UnusableValue("it is not a WAV, FLAC, Ogg, MP3 or AIFF recording") from error
    if not len(samples) or not np.isfinite(samples).all():
        raise UnusableValue("it has no sound in it")
    samples = samples.reshape(len(samples), -1).mean(axis=1)
    ratio = Fraction(rate, own_rate).limit_denominator(1000)
    if ratio == 1:
        return np.asarray(samples)
    from scipy.signal import resample_poly  # It takes a second to import.

    return np.asarray(resample_poly(samples, *ratio.as_integer_ratio()))


def _open(value: object) -> IO[bytes]:
    if isinstance(value, bytes):
        return io.BytesIO(value)
    return cast(IO[bytes], (value if hasattr(value, "open") else Path(str(value))).open("rb"))


@cache
def _mel_filters(rate: int, size: int, bands: int) -> Array:
    """Return triangular filters that are evenly spaced on the mel scale."""
    mels = 2595 * np.log10(1 + np.fft.rfftfreq(size, 1 / rate) / 700)
    centres, spacing = np.linspace(mels[1], mels[-1], bands + 2, retstep=True)
    return np.asarray(np.maximum(1 - np.abs(mels[:, None] - centres[1:-1]) / spacing, 0))
