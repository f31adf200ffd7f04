"""Speech to text, on every way in, against transformers."""

import asyncio
import base64
import re
from difflib import SequenceMatcher

import numpy as np
import openai
import pytest

from tests.support.audio import ENGLISH, FORMS, GERMAN, PAUSE, REPEATS, STORY, recording, wav
from triton_vllm_client import InvalidArgumentError

ROUTE = "/v1/audio/transcriptions"
ENDING = "going to the park"  # whisper-tiny only guesses at the first words


@pytest.fixture
def said(reference):
    text = reference.transcript(ENGLISH)
    assert ENDING in text
    return text


def transcribe(official, file=ENGLISH, **options):
    return official.audio.transcriptions.create(model="whisper", file=file, **options)


def test_whole_and_streamed(official, said):
    assert transcribe(official).text == said
    assert transcribe(official, language="en", response_format="text") == said
    *deltas, done = transcribe(official, language="en", stream=True)
    assert len(deltas) > 1 and {each.type for each in deltas} == {"transcript.text.delta"}
    assert "".join(each.delta for each in deltas) == done.text == said


async def test_the_sdk_and_tensors(sdk, plain, said):
    audio = ENGLISH.read_bytes()
    heard = await sdk.transcribe(audio, model="whisper")
    assert (heard.text, heard.language, round(heard.seconds)) == (said, "en", 4)
    for form in (audio, base64.b64encode(audio)):
        call = await plain.ask(
            model="whisper", audio=form, transcription_request={"language": "en"}
        )
        assert call.text == said


async def test_translation(official, sdk, reference):
    expected = reference.transcript(GERMAN, "de", "translate")
    assert expected != reference.transcript(GERMAN, "de")
    reply = official.audio.translations.create(
        model="whisper", file=GERMAN, extra_body={"language": "de"}
    )
    heard = await sdk.transcribe(
        GERMAN.read_bytes(), model="whisper", language="de", translate=True
    )
    assert reply.text == heard.text == expected


def test_a_prompt_sets_the_style(official, reference, said):
    prompt = "hello there, it is all lower case and has no full stop"
    expected = reference.transcript(ENGLISH, prompt=prompt)
    assert transcribe(official, language="en", prompt=prompt).text == expected != said
    long = {"language": "en", "prompt": f"{prompt} <|endoftext|> " * 100}
    assert transcribe(official, **long, extra_body={"max_completion_tokens": 4}).text


async def test_audio_as_people_have_it(sdk):
    calls = (
        sdk.transcribe(recording(name).read_bytes(), model="whisper", language="en")
        for name in FORMS
    )
    heard = {
        name: (ENDING in each.text, round(each.seconds))
        for name, each in zip(FORMS, await asyncio.gather(*calls), strict=True)
    }
    assert heard == dict.fromkeys(FORMS, (True, 4))


def test_a_recording_longer_than_the_window(official):
    long = {"file": recording("long.mp3"), "language": "en"}
    timed = transcribe(official, **long, response_format="verbose_json")
    # Whisper may put two repeats in one segment, in transformers too.
    starts = [each.start for each in timed.segments for _ in re.findall("park", each.text)]
    assert timed.duration > 60 and len(starts) == REPEATS
    assert starts[-1] == pytest.approx(timed.duration * (1 - 1 / REPEATS), abs=PAUSE)
    assert [each.id for each in timed.segments] == list(range(len(timed.segments)))


@pytest.mark.extended
def test_a_long_recording_streams_as_it_reads_whole(official):
    long = {"file": recording("long.mp3"), "language": "en"}
    *deltas, done = transcribe(official, **long, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == transcribe(official, **long).text


@pytest.mark.extended
async def test_every_format_has_the_words_of_json(official, sdk):
    words = transcribe(official, STORY).text.split()
    assert len(words) > 170
    timed = transcribe(official, STORY, response_format="verbose_json")
    heard = await sdk.transcribe(STORY.read_bytes(), model="whisper", timestamps=True)
    for reply in (timed, heard):
        assert reply.text.split() == "".join(each.text for each in reply.segments).split() == words
    for form in ("srt", "vtt"):
        cues = re.findall(r"--> .*\n(.*)", transcribe(official, STORY, response_format=form))
        assert " ".join(cues).split() == words
    times = [time for each in timed.segments for time in (each.start, each.end)]
    assert times == sorted(times) and timed.duration - 2 < times[-1] <= timed.duration
    assert max(each.end - each.start for each in timed.segments) < 15


def test_silence_has_no_words_and_no_language(official, reference):
    late = transcribe(official, recording("late.wav"), response_format="verbose_json")
    assert (late.language, round(late.segments[0].start)) == ("de", 35)
    assert SequenceMatcher(None, late.text, reference.transcript(GERMAN, "de")).ratio() > 0.7
    hiss = np.random.default_rng(0).normal(0, 100, 80_000).astype("<i2").tobytes()
    for samples in (bytes(160_000), hiss):
        for form in ("text", "srt"):
            assert transcribe(official, wav(samples), response_format=form) == ""


@pytest.mark.parametrize("name", ["music.mp3", "headless.mp3"])
@pytest.mark.parametrize(
    "ending",
    [
        bytes(5000),
        b"LYRICSBEGININD0000210LYR00500" + b"la la" * 100 + b"000529LYRICS200TAG" + bytes(125),
    ],
    ids=["padding", "Lyrics3"],
)
def test_what_follows_an_mp3s_sound_is_no_damage(official, name, ending):
    assert ENDING in transcribe(official, recording(name).read_bytes() + ending, language="en").text


def test_subtitles(official):
    srt, vtt = (
        transcribe(official, language="en", response_format=each) for each in ("srt", "vtt")
    )
    assert re.match(r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\n.*park", srt)
    assert re.match(r"WEBVTT\n\n00:00:00\.000 --> 00:00:0\d\.\d{3}\n.*park", vtt)


@pytest.mark.parametrize(
    "name", sorted(FORMS.keys() - {"headless.mp3", "browser.webm", "program.mpg"})
)
def test_a_torn_file_is_refused(official, name):
    whole = recording(name).read_bytes()
    with pytest.raises(openai.BadRequestError, match=r"cut short|damaged"):
        transcribe(official, (name, whole[: len(whole) * 2 // 3]))


@pytest.mark.parametrize(
    ("audio", "fields", "words"),
    [
        (b"", {}, "the audio is empty"),
        (b"no audio at all", {}, "is not WAV, MP3"),
        pytest.param(wav(bytes(7000), rate=1), {}, "1000 Hz or more, not 1", id="1 Hz"),
        (f"ffconcat version 1.0\nfile {ENGLISH.name}\n".encode(), {}, "is not WAV, MP3"),
        (None, {"language": "klingon"}, "klingon"),
        (None, {"response_format": "pdf"}, "response_format"),
        (None, {"temperature": "hot"}, "temperature"),
        (None, {"langauge": "en"}, "did you mean 'language'"),
        (None, {"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        (None, {"response_format": "srt", "stream": "true"}, "stream needs"),
        (None, {"prompt": "word " * 20_000, "language": "en"}, "prompt"),
        (None, {"model": "tiny"}, "this model generates text"),
    ],
)
def test_bad_requests_are_named(gateway, audio, fields, words):
    file = ENGLISH.read_bytes() if audio is None else audio
    reply = gateway.http.post(ROUTE, data=fields, files={"file": ("a.wav", file)})
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_body_without_a_file_is_refused(gateway):
    for sent in ({"json": {}}, {"files": {"audio": ("a.wav", b"a")}}):
        reply = gateway.http.post(ROUTE, **sent)
        assert reply.status_code == 400 and "file" in reply.json()["error"]["message"]


async def test_the_limit_on_duration_holds_whatever_the_header_says(sdk):
    with pytest.raises(InvalidArgumentError, match="max_audio_seconds is 90"):
        await sdk.transcribe(recording("long.mp3").read_bytes() * 2, model="whisper")


def test_hanging_up_frees_the_engine(stack, gateway):
    form = {
        "data": {"stream": "true", "language": "en"},
        "files": {"file": recording("long.mp3").read_bytes()},
    }
    with gateway.http.stream("POST", ROUTE, **form) as reply:
        assert next(reply.iter_lines()).startswith("data: ")
    stack.assert_idle("whisper")
