"""Write recordings in other forms. Runs in the server's runtime: `encode_audio.py DIR JSON`."""

import json
import sys
from pathlib import Path

import av
import numpy as np

SOURCE_RATE = 16_000


def read(path):
    resampler = av.AudioResampler("s16", "mono", SOURCE_RATE)
    with av.open(path) as container:
        frames = [*container.decode(audio=0), None]
    return np.hstack([each.to_ndarray() for frame in frames for each in resampler.resample(frame)])


def write(path, sources, codec, rate, layout, options, pause=0, lead=0):
    """The sources one after another, each followed by `pause` seconds of silence."""
    silence = np.zeros((1, pause * SOURCE_RATE), np.int16)
    samples = np.hstack([part for source in sources for part in (read(source), silence)])
    samples = np.pad(samples, ((0, 0), (lead * SOURCE_RATE, 0)))
    frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
    frame.sample_rate, frame.pts = SOURCE_RATE, 0
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])


if __name__ == "__main__":
    for name, recipe in json.loads(sys.argv[2]).items():
        write(str(Path(sys.argv[1], name)), **recipe)
