"""Prompts, tools and pictures that several tests share."""

import base64
import io

from PIL import Image

COUNTING = "one, two, three, four,"
COUNTED = " five, six, seven"  # SmolLM2's next five tokens
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
DIALOGUE = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Blue."},
    {"role": "user", "content": "Name another."},
]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def png(colour, size=64, mode="RGB"):
    file = io.BytesIO()
    Image.new(mode, (size, size), colour).save(file, "PNG")
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def about_picture(url):
    question = {"type": "text", "text": "What colour is this? One word."}
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, question]}
    ]
