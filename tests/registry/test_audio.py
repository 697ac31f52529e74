from pathlib import Path

import numpy as np
import pytest
import soundfile

from tpuexp.registry.features.audio.spectrogram import spectrogram

from commands import result_of, rows_of, tpuexp, write


def tone(pitch, rate=8000, seconds=0.3, gain=0.5):
    return gain * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)


def record(path, samples, rate=8000, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return Path(path)


def test_a_sound_gives_one_spectrogram_whatever_its_rate_channels_gain_and_format():
    def loud_part(source):
        return np.maximum(spectrogram(source, 8000, 40, 1, 100), -6)

    plain = loud_part(record("a.wav", tone(700)))
    stereo = np.c_[tone(700, 44100), tone(700, 44100)]
    others = [
        record("b.flac", stereo, 44100),
        record("c.wav", tone(700, gain=0.02), subtype="FLOAT"),
    ]
    for other in (*others, Path("a.wav").read_bytes(), tone(700)):
        np.testing.assert_allclose(loud_part(other), plain, atol=0.1)
    assert loud_part(tone(2000))[10].argmax() > plain[10].argmax()


@pytest.mark.slow
def test_class_folders_of_recordings_train_and_predict():
    random = np.random.default_rng(0)
    for name, pitch in (("low", 300), ("high", 1500)):
        for number in range(15):
            samples = tone(pitch * random.uniform(0.9, 1.1), seconds=random.uniform(0.1, 0.3))
            record(f"sounds/{name}/{number}.WAV", samples, format="WAV")
    write("sounds/low/broken.wav", "not a sound")
    write("sounds/README.md", "notes")
    small = ("problem.features.audio.width=8", "hparams.epochs=10", "hparams.batch_size=8")
    printed = tpuexp("problem=audio", "problem.path=sounds", *small, "out=run").succeeded().out
    assert "low/broken.wav: it is not" in printed and "8,000 Hz" in printed
    assert result_of("run")["value"] == 1
    record("new/a.flac", tone(1500, 44100, seconds=2), 44100)
    tpuexp("predict", "run", "new", "-o", "p.csv").succeeded()
    assert rows_of("p.csv") == [{"id": "a.flac", "label": "high"}]
