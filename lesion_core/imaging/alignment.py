"""Laying one sketch over another, to tell whether they show the same patch of skin."""

from collections.abc import Iterator

import cv2
import numpy as np

from lesion_core.imaging.sketch import mirrored, texture_of

COPY = 0.65  # two photographs of a lesion seldom agree as well as this
_FEWEST_MATCHES, _MOST_MATCHES, _ENOUGH_FOR_SHEAR = 4, 40, 8
_LEAST_OVERLAP, _MOST_ZOOM = 900, 4  # pixels of a texture; times
# The least correlation: a floor that all skin shares, and a multiple of chance at that overlap.
_RIGID, _STRETCHED, _WORTH_STRETCHING = (0.2, 16), (0.12, 11), 0.05
# Dust on a sensor and a watermark agree where they are. Two photographs never line up so exactly.
_UNMOVED, _LEAST_UNMOVED = 3, 0.5
_SMALL_OVERLAP = 3000
_WINDOW = 5, 5  # small, so that a sharp border, which any two lesions share, touches few


def agreement(one: np.void, other: np.void) -> float:
    """How well two sketches' textures agree once they are aligned: up to 1, or 0 if they do not."""
    for move in _moves(one, other):
        if found := _correlation(texture_of(one), texture_of(other), move):
            return found
    return 0


def _moves(one: np.void, other: np.void) -> Iterator[np.ndarray]:
    """The affine maps from one to the other that several matching keypoints imply, best first."""
    if min(one["count"], other["count"]) < _FEWEST_MATCHES:
        return
    (codes, poses), (their_codes, their_poses) = (
        (s["codes"][: s["count"]], s["poses"][: s["count"]].astype(np.float32))
        for s in (one, other)
    )
    found = []
    for sign, asked in ((1, codes), (-1, mirrored(codes))):
        distance, nearest = cv2.batchDistance(
            asked, their_codes, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=1
        )
        best = np.argsort(distance.ravel(), kind="stable")[:_MOST_MATCHES]
        ours = poses[best] * np.array([1, sign, 1, sign], np.float32)
        theirs = their_poses[nearest.ravel()[best]]
        agree = _agreeing(ours, theirs)
        for _ in range(2):  # a caption that both bear may have the most matches
            kept = agree[agree.sum(1).argmax()].copy()
            if kept.sum() < _FEWEST_MATCHES:
                break
            agree[kept] = agree[:, kept] = False
            found.append((ours[kept, :2], theirs[kept, :2], sign))
    for here, there, sign in sorted(found, key=lambda matches: -len(matches[0])):
        fit = (
            cv2.estimateAffine2D if len(here) >= _ENOUGH_FOR_SHEAR else cv2.estimateAffinePartial2D
        )
        move, _ = fit(here, there, ransacReprojThreshold=2, maxIters=50)
        if move is not None:
            yield move * np.array([1, sign, 1])


def _agreeing(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each match, the matches that fit the shift, turn and zoom that it implies."""
    here, there = (poses[:, 0] + 1j * poses[:, 1] for poses in (ours, theirs))
    turn = theirs[:, 2] / ours[:, 2] * np.exp(1j * (theirs[:, 3] - ours[:, 3]))
    expected, found = turn[:, None] * (here - here[:, None]), there - there[:, None]
    reach = np.abs(expected)
    agree = (np.abs(expected - found) < 0.25 * reach + 1) & (reach > 1)
    agree &= np.abs(turn - turn[:, None]) < 0.35 * np.abs(turn)[:, None]
    np.fill_diagonal(agree, True)
    return agree


def _correlation(one: np.ndarray, other: np.ndarray, move: np.ndarray) -> float:
    """The median correlation of fine detail over the overlap, or 0 if chance could explain it.

    A ring, a ruler or a caption covers less than half of the overlap, so it cannot move a median.
    """
    zoom = abs(np.linalg.det(move[:, :2])) ** 0.5
    if not 1 / _MOST_ZOOM < zoom < _MOST_ZOOM:
        return 0
    if zoom > 1:  # compare where the skin is smaller
        one, other, move, zoom = other, one, cv2.invertAffineTransform(move), 1 / zoom
    size = other.shape[::-1]
    both = cv2.min(cv2.warpAffine(one, move, size, flags=cv2.INTER_NEAREST), other)
    skin = cv2.erode(both, np.ones((5, 5), np.uint8)) > 0
    if (overlap := int(skin.sum())) < _LEAST_OVERLAP:
        return 0
    smooth = cv2.GaussianBlur(one.astype(np.float32), (0, 0), 0.5 * (zoom**-2 - 1) ** 0.5 + 0.01)
    laid, below = cv2.warpAffine(smooth, move, size), other.astype(np.float32)
    most, found = np.percentile(_correlations(laid, below, skin), [30, 50]).tolist()
    chance = overlap**-0.5
    if most < 0.5 - overlap / _SMALL_OVERLAP / 2:  # one border can fill half of a small overlap
        return 0
    if (np.abs(move - np.eye(2, 3)) @ (*size, 1)).max() < _UNMOVED:
        return found * (found > _LEAST_UNMOVED)
    if found > max(_RIGID[0], _RIGID[1] * chance):
        return found
    if found < _WORTH_STRETCHING:
        return 0
    # Stretching can fit any border, so now most of the overlap must agree, and not just half.
    stretched = np.percentile(_correlations(_stretched(laid, below, skin), below, skin), 30)
    return found if stretched > max(_STRETCHED[0], _STRETCHED[1] * chance) else 0


def _stretched(one: np.ndarray, other: np.ndarray, skin: np.ndarray) -> np.ndarray:
    """Skin gives under a dermatoscope. A smooth optical flow takes up the few pixels that is."""
    target, source = (40 * _band(texture, 1.1, 11) * skin + 128 for texture in (other, one))
    flow = cv2.calcOpticalFlowFarneback(target, source, np.empty(0), 0.5, 0, 21, 3, 5, 1.2, 0)
    rows, columns = np.indices(other.shape, np.float32)
    return cv2.remap(one, columns + flow[..., 0], rows + flow[..., 1], cv2.INTER_LINEAR)


def _correlations(one: np.ndarray, other: np.ndarray, skin: np.ndarray) -> np.ndarray:
    a, b = (_band(texture, 0.6, 5) * skin for texture in (one, other))
    ab, aa, bb = (cv2.blur(x, _WINDOW)[::2, ::2][skin[::2, ::2]] for x in (a * b, a * a, b * b))
    return ab / np.sqrt(np.abs(aa * bb) + 1e-3)


def _band(texture: np.ndarray, finest: float, coarsest: int) -> np.ndarray:
    return cv2.GaussianBlur(texture, (0, 0), finest) - cv2.blur(texture, (coarsest, coarsest))
