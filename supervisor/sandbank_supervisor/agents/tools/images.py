"""Prepares an image for a model.

A provider refuses the whole request if one image is damaged, animated or too large, and would go
on refusing it for as long as the image is in the conversation.
"""

import io
import re

from pydantic_ai import BinaryContent

from .tool import Result, ToolError

MAX_SIDE = 1568
"""The most pixels on the longer side. Providers scale a larger image down, or refuse it."""
MAX_BYTES = 1 << 20
MAX_PIXELS = 50_000_000
"""The largest image that is decoded. Decoding it takes 200 MB of memory."""

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_SIGNATURE = re.compile(rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)


def is_image(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data))


def show_image(data: bytes, name: str) -> Result:
    """The result of Read for an image. This blocks, so call it in a thread."""
    from PIL import Image, ImageOps  # Most agents never read an image.

    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
        image.load()
        result: Result = {"width": width, "height": height}
        kind = str(image.format)
        is_animated = getattr(image, "is_animated", False)
        if is_animated or max(image.size) > MAX_SIDE or len(data) > MAX_BYTES:
            smaller = ImageOps.exif_transpose(image).convert("RGBA")
            smaller.thumbnail((MAX_SIDE, MAX_SIDE))
            smaller.save(encoded := io.BytesIO(), kind := "PNG")
            if encoded.tell() > MAX_BYTES:
                smaller.convert("RGB").save(encoded := io.BytesIO(), kind := "JPEG")
            data = encoded.getvalue()
            shown = "Its first frame is" if is_animated else "It is"
            result["note"] = f"{shown} shown at {smaller.width} by {smaller.height} pixels."
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = "it is damaged" if isinstance(error, OSError | SyntaxError) else error
        raise ToolError(f"The image {name} cannot be shown: {reason}.") from None
    return {**result, "image": BinaryContent(data, media_type=f"image/{kind.lower()}")}
