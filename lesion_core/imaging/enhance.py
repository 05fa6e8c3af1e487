"""A mean filter, then contrast-limited adaptive histogram equalisation (CLAHE) of lightness."""

import cv2
import numpy as np

from lesion_core.recipes.imaging import Imaging

_DEFAULTS = Imaging()
_BAND_ROWS = 48


def enhance(image: np.ndarray, settings: Imaging = _DEFAULTS) -> np.ndarray:
    """Smooth an image and equalise its lightness, leaving colour differences alone.

    Parameters
    ----------
    image
        RGB uint8 of shape (height, width, 3).
    settings
        Its `mean_filter`, `clip_limit` and `tiles` are used.

    Returns
    -------
    np.ndarray
        A new image of the same shape and type.

    Examples
    --------
    >>> from lesion_core.imaging.synthetic import draw
    >>> enhance(draw(0, seed=1)[0], Imaging(clip_limit=4)).shape
    (225, 300, 3)
    """
    smooth = cv2.blur(image, (settings.mean_filter, settings.mean_filter))
    if settings.clip_limit == 0:
        return smooth
    # Changing luma (YCbCr's Y) adds one amount to all channels, so no other colour space is needed.
    luma = cv2.cvtColor(smooth, cv2.COLOR_RGB2GRAY)
    cv2.createCLAHE(settings.clip_limit, (settings.tiles, settings.tiles)).apply(luma, luma)
    # Whole-picture temporaries would cost more in page faults than in arithmetic.
    for top in range(0, len(smooth), _BAND_ROWS):
        band, new = smooth[top : top + _BAND_ROWS], luma[top : top + _BAND_ROWS]
        old = cv2.cvtColor(band, cv2.COLOR_RGB2GRAY)
        # Gain and loss go separately, which keeps the sums in saturating 8-bit arithmetic.
        cv2.add(band, cv2.cvtColor(cv2.subtract(new, old), cv2.COLOR_GRAY2RGB), dst=band)
        cv2.subtract(band, cv2.cvtColor(cv2.subtract(old, new), cv2.COLOR_GRAY2RGB), dst=band)
    return smooth
