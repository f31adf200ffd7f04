"""Test recordings. Those in `speech/` are espeak-ng's voice, and the rest come of them."""

import io
import wave
from pathlib import Path

from tests.support.runtime import SCRIPTS
from tests.support.weights import made

ENGLISH = Path(__file__).with_name("speech") / "english.flac"
GERMAN = ENGLISH.with_name("german.flac")


def _form(codec, rate, layout="stereo", **options):
    return {"codec": codec, "rate": rate, "layout": layout, "options": options}


FORMS = {
    "mono.wav": _form("pcm_s16le", 16_000, "mono"),
    "stereo.wav": _form("pcm_s16le", 16_000),
    "studio.wav": _form("pcm_s24le", 96_000),
    "music.mp3": _form("mp3", 44_100),
    "headless.mp3": _form("mp3", 22_050, "mono", write_xing="0"),
    "memo.m4a": _form("aac", 44_100, "mono"),
    "web.m4a": _form("aac", 48_000, movflags="faststart"),
    "lossless.flac": _form("flac", 32_000),
    "vorbis.ogg": _form("vorbis", 44_100),
    "opus.ogg": _form("libopus", 48_000, "mono"),
    "saved.webm": _form("libopus", 48_000),
    "program.mpg": _form("mp2", 44_100),
    "browser.webm": _form("libopus", 48_000, "mono", live="1"),
}
"""The English recording as people have it."""

STORY = ENGLISH.with_name("story.ogg")
"""Some 50 seconds without a long pause."""

REPEATS, PAUSE = 5, 10


def recording(name):
    """One of `FORMS`, or `long.mp3`: the English one `REPEATS` times, with a pause after each.

    `late.wav` is the German one after 35 seconds of silence.
    """
    recipes = {each: {"sources": [str(ENGLISH)], **form} for each, form in FORMS.items()}
    long = {"sources": [str(ENGLISH)] * REPEATS, "pause": PAUSE, **_form("mp3", 16_000, "mono")}
    late = {"sources": [str(GERMAN)], "lead": 35, **FORMS["mono.wav"]}
    return (
        made(
            "audio", SCRIPTS / "encode_audio.py", **recipes, **{"long.mp3": long, "late.wav": late}
        )
        / name
    )


def wav(samples, rate=16_000):
    """Of bytes, two for each sample."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples)
    return file.getvalue()
