"""Decode each image once, and compute all of its requested results.

Shards, `predict`, `segment` and network training all read their images through this code.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from lesion_core.catalog import sources
from lesion_core.catalog.fingerprint import fingerprint
from lesion_core.catalog.listing import File
from lesion_core.encoders.loading import load, runs_on_gpu
from lesion_core.encoders.spec import (
    FACTS,
    SKETCHES,
    Encoder,
    Extraction,
    FeatureSpec,
    OutlineSpec,
    ViewSpec,
)
from lesion_core.errors import LesionError, UnreadableFile, UnreadableImage, describe
from lesion_core.extraction.plan import Item
from lesion_core.imaging import views
from lesion_core.imaging.decode import Picture, decode
from lesion_core.imaging.enhance import enhance
from lesion_core.imaging.quality import detail
from lesion_core.imaging.segment import Outline, segment
from lesion_core.imaging.sketch import sketch
from lesion_core.machine.processes import map_ahead
from lesion_core.recipes.imaging import Imaging
from lesion_core.store.keys import checksum
from lesion_core.store.results import Row

_FACTS_SIZE = Imaging().size
_CPU_BATCH, _GPU_BATCH = 64, 256


class SetAside(NamedTuple):
    content: str
    reason: str
    permanent: bool  # the file's content is at fault, so a retry cannot help


@dataclass
class Results:
    rows: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    values: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    set_aside: list[SetAside] = field(default_factory=list)
    seconds: Counter[str] = field(default_factory=Counter)  # by stage
    encoding: Counter[str] = field(default_factory=Counter)  # seconds by key


class _Prepared(NamedTuple):
    values: list[Any]  # one for each need: facts, a sketch, an outline, or the pixels to encode
    seconds: dict[str, float]


class ChangedFile(UnreadableFile):
    """The file was replaced or deleted after it was listed. The next run sees it as it is."""


class ImageCache:
    """One image, and what has been derived from it so far."""

    def __init__(self, file: File, outlines: Mapping[str, Outline] | None = None) -> None:
        self.file = file
        self.outlines = dict(outlines or {})
        self.seconds: dict[str, float] = defaultdict(float)
        self._made: dict[Any, Any] = {}

    @cached_property
    def data(self) -> bytes:
        try:
            data = sources.read(self.file.source, self.file.path)
        except UnreadableFile as error:
            if isinstance(error.__cause__, FileNotFoundError) and sources.was_deleted(error.url):
                raise ChangedFile(error.url, "it was moved or deleted during the run") from error
            raise
        if checksum(data) != self.file.content:
            raise ChangedFile(self.file.url, "it changed while it was read")
        return data

    def picture(self, size: int) -> Picture:
        return self._once("decode", size, lambda: decode(self.data, size=size))

    def enhanced(self, settings: Imaging) -> np.ndarray:
        pixels = self.picture(settings.size).pixels
        return self._once("enhance", settings, lambda: enhance(pixels, settings))

    def facts(self) -> dict[str, Any]:
        pixels, height, width = self.picture(_FACTS_SIZE)
        measured = {"fingerprint": fingerprint(pixels), "detail": detail(pixels)}
        return {"height": height, "width": width} | measured

    def sketch(self) -> np.ndarray:
        pixels = self.picture(_FACTS_SIZE).pixels
        return self._once("sketch", None, lambda: sketch(pixels))

    def outline(self, spec: OutlineSpec, probability: np.ndarray | None = None) -> Outline:
        if spec.key not in self.outlines:
            pixels = self.picture(spec.size).pixels
            with _timed(self.seconds, "segment"):
                found = segment(pixels, spec.segmentation, probability=probability)
            self.outlines[spec.key] = found
        return self.outlines[spec.key]

    def view(self, spec: ViewSpec, size: tuple[int, int], variant: int = 0) -> np.ndarray:
        if variant:
            return views.augment(self.view(spec, size), views.view_seed(self.file.content, variant))
        raw = self.picture(spec.imaging.size).pixels
        pixels = self.enhanced(spec.imaging) if spec.enhanced else raw
        contour = self.outlines[spec.outline.key].contour if spec.outline else None
        return self._once(
            "views", (spec.key, size), lambda: views.view(pixels, spec.kind, size, contour)
        )

    def _once(self, stage: str, key: Any, make: Callable[[], Any]) -> Any:
        if (stage, key) not in self._made:
            with _timed(self.seconds, stage):
                self._made[stage, key] = make()
        return self._made[stage, key]


class Extractor:
    """Compute facts, outlines and features. `search_paths` are folders of encoder weights."""

    def __init__(self, extraction: Extraction, search_paths: Sequence[str], threads: int) -> None:
        self.outlines = {spec.key: spec for spec in extraction.outlines}
        self.features = {spec.key: spec for spec in extraction.features}
        self.extraction, self.search_paths, self.threads = extraction, search_paths, threads

    def load(self, encoders: Sequence[Encoder]) -> None:
        self.runtimes = load(encoders, self.search_paths, self.threads)

    def run(
        self, items: Sequence[Item], stored: Mapping[str, Mapping[str, Outline]] | None = None
    ) -> Results:
        """Compute what `items` need, reusing the `stored` outlines (by content, then key)."""
        keys = {key for item in items for key, _ in item.needs}
        encoders = [spec.encoder for key, spec in self.features.items() if key in keys]
        encoders += [spec.edges for spec in self.outlines.values() if spec.edges]
        results = Results()
        with _timed(results.seconds, "load"):
            self.load(encoders)
        on_gpu = any(map(runs_on_gpu, encoders))
        batch = _GPU_BATCH if on_gpu else _CPU_BATCH
        waiting: dict[str, list[np.ndarray]] = defaultdict(list)
        # Other threads prepare a bounded number of images while the encoders run.
        ahead = 2 * (batch if on_gpu else self.threads)
        prepare = partial(self._prepare, stored or {})
        for made, item in zip(map_ahead(prepare, items, self.threads, ahead), items, strict=True):
            if isinstance(made, SetAside):
                results.set_aside.append(made)
                continue
            results.seconds.update(made.seconds)
            for (key, variant), value in zip(item.needs, made.values, strict=True):
                results.rows[key].append((item.file.content, variant))
                (waiting if key in self.features else results.values)[key].append(value)
                if len(waiting.get(key, ())) == batch:
                    self._encode(key, waiting.pop(key), results)
        for key, pixels in waiting.items():
            self._encode(key, pixels, results)
        return results

    def encode(self, spec: FeatureSpec, pixels: np.ndarray) -> np.ndarray:
        runtime = self.runtimes[spec.encoder.key]
        return np.mean([runtime(views.flipped(pixels, flip)) for flip in range(spec.flips)], axis=0)

    def _encode(self, key: str, pixels: list[np.ndarray], results: Results) -> None:
        with _timed(results.seconds, "encode"), _timed(results.encoding, key):
            results.values[key].extend(self.encode(self.features[key], np.stack(pixels)))

    def _prepare(
        self, stored: Mapping[str, Mapping[str, Outline]], item: Item
    ) -> _Prepared | SetAside:
        cache = ImageCache(item.file, stored.get(item.file.content))
        try:
            return _Prepared([self._make(cache, *need) for need in item.needs], cache.seconds)
        except UnreadableImage as error:
            return SetAside(item.file.content, str(error), permanent=True)
        except ChangedFile as error:
            return SetAside(item.file.content, error.cause, permanent=False)
        except LesionError:
            raise
        except Exception as error:  # the machine or the program is at fault, and not the file
            raise LesionError(
                f"Work on {item.file.url} failed, though the file can be read. All finished work "
                f"is kept. The cause: {describe(error)}"
            ) from error

    def _make(self, cache: ImageCache, key: str, variant: int) -> Any:
        if key == FACTS:
            return cache.facts()
        if key == SKETCHES:
            return cache.sketch()
        if key in self.outlines:
            return self.outline(cache, self.outlines[key])
        spec = self.features[key]
        if spec.view.outline:
            self.outline(cache, spec.view.outline)
        return cache.view(spec.view, spec.encoder.size, variant)

    def outline(self, cache: ImageCache, spec: OutlineSpec) -> Outline:
        if spec.edges is None or spec.key in cache.outlines:
            return cache.outline(spec)
        small = views.resize(cache.picture(spec.size).pixels, spec.edges.size)
        probability = self.runtimes[spec.edges.key](small[None])
        return cache.outline(spec, probability.reshape(spec.edges.size))


@contextmanager
def _timed(seconds: Any, stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[stage] += time.perf_counter() - start
