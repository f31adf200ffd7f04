"""Decodes callers' pictures, within the model's limits."""

import io

from PIL import Image, ImageOps

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_server.config.settings import Settings

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def decode_pictures(files: list[bytes], settings: Settings) -> list[Image.Image]:
    settings.check_size("the number of images", len(files), "max_images")
    return [_decode(f"image[{index}]", data, settings) for index, data in enumerate(files)]


def _decode(name: str, data: bytes, settings: Settings) -> Image.Image:
    settings.check_size(name, len(data), "max_image_bytes")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            # So far only the header has been read.
            settings.check_size(name, picture.width * picture.height, "max_image_pixels")
            upright = ImageOps.exif_transpose(picture).convert("RGBA")
    except Image.DecompressionBombError:
        limit = f"max_image_pixels is {settings.max_image_pixels}"
        raise InvalidArgumentError(f"{name} is too large: {limit}") from None
    except (OSError, ValueError, SyntaxError):
        raise InvalidArgumentError(f"{name} is not a whole {', '.join(_FORMATS)} file") from None
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
