"""HTML for notebooks. Text is escaped, as it may hold the user's names."""

import base64
import html
import io
from collections.abc import Iterable

from PIL import Image

# Smaller pictures are enlarged by a whole factor, to at most this many pixels.
SHOWN_SIDE = 80


def table(rows: Iterable[Iterable[str | Image.Image]]) -> str:
    lines = ("".join(f'<td style="padding: 2px 4px">{_cell(cell)}</td>' for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _cell(content: str | Image.Image) -> str:
    if isinstance(content, str):
        return html.escape(content)
    file = io.BytesIO()
    content.save(file, "PNG")
    width = content.width * max(1, SHOWN_SIDE // content.width)
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<img src="{source}" width="{width}" style="image-rendering: pixelated">'
