"""Extracts what validation needs from each image, so that the image itself need not stay in memory."""

from functools import cache

import attrs
import cv2
import numpy as np

from core.captures.frame import Frame
from core.captures.loading import FrameImage, limit_image_size
from core.captures.masks import resize_array, resize_mask
from core.randomness import generator

FEATURE_PIXELS = 320 * 240
THUMBNAIL_PIXELS = 96 * 72
MAX_KEYPOINTS = 600
# An eighth of OpenCV's default, since indoor texture is faint.
CONTRAST_THRESHOLD = 0.005
# Keypoints within this many pixels of a masked pixel describe the fill and not the scene.
MASK_MARGIN = 3
DESCRIPTOR_LENGTH = 128
# The visual vocabulary: this many hash tables, each keyed by the signs of this many random projections.
HASH_TABLE_COUNT, HASH_BITS = 2, 10


@attrs.frozen(eq=False)
class ViewFeatures:
    """The SIFT keypoints of one frame, and a small grayscale copy of its image."""

    frame: Frame
    # The (height, width) at which keypoints were detected. All pixel thresholds refer to it.
    size: tuple[int, int]
    # (x, y) in pixels, with centers at +0.5.
    pixels: np.ndarray
    # Unit vectors in the camera frame.
    rays: np.ndarray
    descriptors: np.ndarray
    thumbnail: np.ndarray
    thumbnail_mask: np.ndarray
    valid_fraction: float

    @property
    def focal_length(self) -> float:
        """The mean focal length in pixels at `size`."""
        return float(self.frame.get_intrinsics(self.size).diagonal()[:2].mean())

    @property
    def uv(self) -> np.ndarray:
        """The keypoints as fractions of the image's width and height."""
        return np.asarray(self.pixels / self.size[::-1])

    def compute_unit_descriptors(self) -> np.ndarray:
        """Return RootSIFT descriptors, which have unit length."""
        descriptors = self.descriptors.astype(np.float32)
        return np.asarray(np.sqrt(descriptors / np.maximum(descriptors.sum(1, keepdims=True), 1)))

    def compute_word_histogram(self) -> np.ndarray:
        """Return a bag of visual words, for retrieving similar images."""
        bits = (self.compute_unit_descriptors() @ _get_hash_projections() > 0).reshape(
            -1, HASH_TABLE_COUNT, HASH_BITS
        )
        words = bits @ (1 << np.arange(HASH_BITS)) + (np.arange(HASH_TABLE_COUNT) << HASH_BITS)
        return np.bincount(words.ravel(), minlength=HASH_TABLE_COUNT << HASH_BITS).astype(np.float32)


@cache
def _get_hash_projections() -> np.ndarray:
    """Each projection sums to 0, because descriptors are nonnegative and would otherwise share most signs."""
    projections = generator(0, 0, "visual words").normal(size=(DESCRIPTOR_LENGTH, HASH_TABLE_COUNT * HASH_BITS))
    return np.asarray(projections - projections.mean(0), np.float32)


def extract_features(image: FrameImage) -> ViewFeatures:
    """Detect keypoints in the valid pixels of `image`. The pose is not used."""
    size, thumbnail_size = (limit_image_size(*image.size, pixels) for pixels in (FEATURE_PIXELS, THUMBNAIL_PIXELS))
    gray = resize_array(cv2.cvtColor(image.rgb, cv2.COLOR_RGB2GRAY), size)
    detection_mask = cv2.erode(resize_mask(image.valid_mask, size).astype(np.uint8), None, iterations=MASK_MARGIN)
    detector = cv2.SIFT.create(MAX_KEYPOINTS, 3, CONTRAST_THRESHOLD, 10, 1.6, cv2.CV_8U, True)
    keypoints, descriptors = detector.detectAndCompute(gray, detection_mask)
    pixels = np.array([keypoint.pt for keypoint in keypoints]).reshape(-1, 2) + 0.5
    rays = np.column_stack([pixels, np.ones(len(pixels))]) @ np.linalg.inv(image.frame.get_intrinsics(size)).T
    return ViewFeatures(
        image.frame,
        size,
        pixels,
        rays / np.linalg.norm(rays, axis=1, keepdims=True),
        descriptors if len(pixels) else np.empty((0, DESCRIPTOR_LENGTH), np.uint8),
        resize_array(gray, thumbnail_size),
        resize_mask(image.valid_mask, thumbnail_size),
        float(image.valid_mask.mean()),
    )
