"""Rendering pages: single HTML files that load nothing, and in which users' text stays text."""

import base64
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from lesion_core.imaging.views import resize

_THUMBNAIL = 200


def render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["count"] = "{:,}".format
    environment.filters["svg"] = lambda data: data_url("image/svg+xml", data)
    return environment.get_template(template).render(**values).encode()


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def thumbnail(image: np.ndarray, contour: np.ndarray | None = None) -> str:
    scale = _THUMBNAIL / max(image.shape[:2])
    rows, columns = (max(1, round(side * scale)) for side in image.shape[:2])
    small = cv2.cvtColor(resize(image, (rows, columns)), cv2.COLOR_RGB2BGR)
    if contour is not None:
        points = (contour[:, ::-1] * (columns, rows)).round().astype(np.int32)
        cv2.polylines(small, [points], True, (60, 255, 60), 1, cv2.LINE_AA)
    return data_url(
        "image/jpeg", cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
    )
