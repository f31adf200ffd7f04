"""Decodes callers' pictures, within the model's limits. A small file can be a huge picture."""

import asyncio
import contextlib
import functools
import io
from collections.abc import Iterator

from PIL import Image, ImageOps

from triton_vllm_protocol.budget import Budget
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.offload.work import hold_until_rendered

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_budget = functools.cache(Budget)


async def decode_pictures(files: list[bytes], settings: Settings) -> list[Image.Image]:
    """Waits while other requests' pictures fill `max_total_image_pixels`."""
    settings.check_size("the number of images", len(files), "max_images")
    named = [(f"image[{index}]", data, settings) for index, data in enumerate(files)]
    pixels = await asyncio.to_thread(lambda: sum(_pixels(*each) for each in named))
    settings.check_size("all images together", pixels, "max_total_image_pixels")
    await hold_until_rendered(_budget(settings.max_total_image_pixels), pixels)
    return [await asyncio.to_thread(_decode, *each) for each in named]


def _pixels(name: str, data: bytes, settings: Settings) -> int:
    settings.check_size(name, len(data), "max_image_bytes")
    with _opened(name, data, settings) as picture:  # only its header is read
        settings.check_size(name, pixels := picture.width * picture.height, "max_image_pixels")
        return pixels


def _decode(name: str, data: bytes, settings: Settings) -> Image.Image:
    with _opened(name, data, settings) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        if not picture.has_transparency_data:
            return picture.convert("RGB")
        flat, layer = Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
        flat.paste(layer, mask=layer)
        return flat


@contextlib.contextmanager
def _opened(name: str, data: bytes, settings: Settings) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            yield picture
    except Image.DecompressionBombError:
        limit = f"max_image_pixels is {settings.max_image_pixels}"
        raise InvalidArgumentError(f"{name} is too large: {limit}") from None
    except (OSError, ValueError, SyntaxError):
        raise InvalidArgumentError(f"{name} is not a whole {', '.join(_FORMATS)} file") from None
