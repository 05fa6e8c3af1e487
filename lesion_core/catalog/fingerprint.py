"""Perceptual hashes, to find re-encoded or resized copies without comparing all pairs."""

from collections.abc import Iterator

import numpy as np

BYTES = 64
_MAX_DISTANCE = 96  # of 512 bits; unrelated pictures differ in about 256
_BANDS, _BAND_BITS, _WINDOW = 48, 24, 3
_SAMPLE, _CROWD, _OF_CROWD = 2048, 12, 0.4


def _frequencies() -> tuple[np.ndarray, np.ndarray]:
    """Choose mid-frequency DCT terms, as the highest do not survive compression."""
    # All pictures share the lowest (a central spot) and the even ones (a dermatoscope's ring).
    rows, columns = np.indices((32, 32)).reshape(2, -1)
    useful = (rows + columns > 4) & ((rows % 2 == 1) | (columns % 2 == 1))
    order = np.argsort((rows**2 + columns**2)[useful], kind="stable")[: 8 * BYTES]
    return rows[useful][order], columns[useful][order]


_RING = _frequencies()


def fingerprint(image: np.ndarray) -> bytes:
    """Hash an RGB image to the signs of 512 DCT terms of its brightness; all zero if it is flat."""
    import cv2  # here, as comparing stored fingerprints must not wait for it

    from lesion_core.imaging.views import resize

    grey = resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (128, 128)).astype(np.float32)
    terms = cv2.dct(grey)[_RING]
    return np.packbits(terms > 1e-2).tobytes()


def as_array(fingerprints: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(fingerprints), np.uint8).reshape(-1, BYTES)


def near_pairs(prints: np.ndarray, first: int | None = None) -> np.ndarray:
    """Find near-duplicates, as (pairs, 2) indices into `prints`.

    Copies agree on most bits, so sorting by a random subset of the bits makes them neighbours, and
    only neighbours are compared. With `first`, pairs that lie wholly past it may be left out.
    """
    usable = np.flatnonzero(np.bitwise_count(prints).sum(1) > _MAX_DISTANCE * 1.5)
    words = np.ascontiguousarray(prints[usable]).view(np.uint64)
    pairs = [np.empty((0, 2), np.int64)]
    if first is None or first > _BANDS:
        candidates = _neighbours(words)
    else:  # comparing so few with all the others is cheaper than sorting
        everyone = np.arange(len(words))
        candidates = ((np.full(len(words), one), everyone) for one in everyone[usable < first])
    for one, other in candidates:
        near = (_distances(words[one], words[other]) <= _MAX_DISTANCE) & (one != other)
        pairs.append(np.sort(np.column_stack([one[near], other[near]])))
    near = np.unique(np.concatenate(pairs), axis=0)
    return usable[near[_stand_out(words, near)]]


def _stand_out(words: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Whether each pair is far nearer than its crowd. A shared ring or caption can outweigh faint
    lesions, and then it brings a whole crowd near."""
    sample = words[:: len(words) // _SAMPLE + 1]
    if len(sample) <= _CROWD:
        return np.ones(len(pairs), bool)
    rows, places = np.unique(pairs[:, 0], return_inverse=True)
    crowd = np.array([np.partition(_distances(sample, words[n]), _CROWD)[_CROWD] for n in rows])
    return _distances(words[pairs[:, 0]], words[pairs[:, 1]]) <= _OF_CROWD * crowd[places]


def _distances(words: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.bitwise_count(words ^ others).sum(1)


def _neighbours(words: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    bits = np.unpackbits(np.ascontiguousarray(words.view(np.uint8).T), axis=0)
    random = np.random.default_rng(0)
    for _ in range(_BANDS):
        band = np.zeros(len(words), np.uint32)
        for bit in random.choice(len(bits), _BAND_BITS, replace=False):
            band = band << 1 | bits[bit]
        order = np.argsort(band, kind="stable")
        for gap in range(1, _WINDOW + 1):
            yield order[:-gap], order[gap:]
