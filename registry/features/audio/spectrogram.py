"""From a recording to its log-mel spectrogram."""

import io
import math
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import soundfile

from tpuexp import UnusableValue

_WINDOW_SECONDS = 0.025
_RANGE = 1e-7  # 70 dB below the loudest


def spectrogram(value: Any, rate: int, bands: int, seconds: float, frames_a_second: int) -> Any:
    """Frames by bands, from a path, a file's bytes, or samples that are at `rate` already."""
    samples = _samples(value, rate, seconds)
    window, hop = round(_WINDOW_SECONDS * rate), rate // frames_a_second
    padded = np.pad(samples - samples.mean(), (window // 2, window - window // 2))
    frames = np.lib.stride_tricks.sliding_window_view(padded, window)[::hop]
    size = 2 ** math.ceil(math.log2(2 * window))
    power = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1], size)) ** 2
    mel = power @ _filters(rate, size, bands)
    # Against its own peak, so that the microphone's gain does not matter.
    return np.log(mel / max(mel.max(), 1e-20) + _RANGE)


def sample_rate_of(value: Any) -> int | None:
    try:
        with _opened(value) as file:
            return int(soundfile.info(file).samplerate)
    except (OSError, soundfile.SoundFileError):
        return None


def _samples(value: Any, rate: int, seconds: float) -> Any:
    if isinstance(value, list | np.ndarray):
        samples, own_rate = np.asarray(value, np.float64)[: math.ceil(seconds * rate)], rate
    else:
        try:
            with _opened(value) as file, soundfile.SoundFile(file) as sound:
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
        return samples
    from scipy.signal import resample_poly  # a second to import

    return resample_poly(samples, *ratio.as_integer_ratio())


def _opened(value: Any) -> Any:
    if isinstance(value, bytes):
        return io.BytesIO(value)
    return value.open("rb") if hasattr(value, "open") else open(value, "rb")  # noqa: PTH123


@cache
def _filters(rate: int, size: int, bands: int) -> Any:
    """Triangles that are evenly spaced on the mel scale."""
    mels = 2595 * np.log10(1 + np.fft.rfftfreq(size, 1 / rate) / 700)
    centres, spacing = np.linspace(mels[1], mels[-1], bands + 2, retstep=True)
    return np.maximum(1 - np.abs(mels[:, None] - centres[1:-1]) / spacing, 0)
