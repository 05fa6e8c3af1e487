"""Recipe sections for the imaging stages. The planner imports these, so they stay light."""

from pydantic import Field, field_validator

from lesion_core.recipes.base import Section

EDGE_SIZE = 128
"""Side of the square picture that the edge network reads, and of the map that it returns."""


class Imaging(Section):
    """The size at which pictures are processed, and their enhancement."""

    size: int = Field(default=450, ge=32, le=4096)
    """Cap on the shorter side of the decoded picture, in pixels."""
    mean_filter: int = Field(default=5, ge=1, le=31)
    """Side of the mean filter; 1 turns it off."""
    clip_limit: float = Field(default=2.0, ge=0, le=40)
    """CLAHE's limit on contrast gain; 0 turns CLAHE off."""
    tiles: int = Field(default=8, ge=1, le=16)
    """CLAHE's tiles along each side."""

    @field_validator("mean_filter")
    @classmethod
    def _odd(cls, side: int) -> int:
        if side % 2 == 0:
            raise ValueError("must be odd, or the filter would shift the picture")
        return side


class Segmentation(Section):
    """The GVF field and the snake. Lengths are in pixels of the grid that they run on."""

    mu: float = Field(default=0.035, ge=0.001, le=1)
    """Smoothness of the field. Raise it for noisy edges."""
    points: int = Field(default=64, ge=16, le=512)
    """Points on the snake."""
    steps: int = Field(default=18, ge=0, le=2000)
    """Steps that the snake takes; 0 returns the initial contour."""
    tension: float = Field(default=0.03, ge=0, le=100)
    """Resistance to stretching. Raise it for a shorter outline."""
    rigidity: float = Field(default=0.4, ge=0, le=1000)
    """Resistance to bending. Raise it for a rounder outline."""
    margin: float = Field(default=0.016, ge=-0.2, le=0.5)
    """Skin kept around the snake, as a share of the square root of its area."""
    edge_epochs: int = Field(default=9, ge=1, le=1000)
    """Epochs of training the edge network on expert masks."""
