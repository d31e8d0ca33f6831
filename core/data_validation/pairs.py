"""Selects a linear number of view pairs, and matches their keypoints without using the poses."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch

from core.captures.capture import get_natural_sort_key, stack_poses
from core.captures.selection import embed_poses
from core.data_validation.features import ViewFeatures

# Each view is paired with the views at these offsets in name order, and with its nearest by pose and by appearance.
NAME_OFFSETS = (1, 2)
NEIGHBOR_COUNT = 2
# Sparser pairs at offsets 4, 16, 64 and so on give a slow video its parallax.
OFFSET_GROWTH = 4
MAX_EXHAUSTIVE_VIEWS = 8
# Neighbors are searched within blocks of this many views in name order, which bounds the cost for each view.
BLOCK_SIZE = 2048
LOWE_RATIO = 0.8
# Any 7 matches fit a fundamental matrix, so a pair needs well more inliers.
MIN_INLIERS = 14
RANSAC_THRESHOLD = 1.0
# A match that moves fewer pixels than this is a watermark, a timestamp or part of the rig.
MIN_DISPLACEMENT = 0.25


class ViewPair(NamedTuple):
    """Putative matches between views `first` and `second`, as keypoint indices."""

    first: int
    second: int
    first_keypoints: np.ndarray
    second_keypoints: np.ndarray
    # The matches that one fundamental matrix explains.
    inlier_mask: np.ndarray

    @property
    def inlier_count(self) -> int:
        """The number of matches in `inlier_mask`."""
        return int(self.inlier_mask.sum())

    def reverse(self) -> "ViewPair":
        """Return the same matches with the two views exchanged."""
        return ViewPair(self.second, self.first, self.second_keypoints, self.first_keypoints, self.inlier_mask)


def sort_view_indices(views: Sequence[ViewFeatures]) -> list[int]:
    """Return the indices of `views` in the order of their frames' names."""
    return sorted(range(len(views)), key=lambda index: get_natural_sort_key(views[index].frame.name))


def select_view_pairs(views: Sequence[ViewFeatures]) -> list[tuple[int, int]]:
    """Return sorted pairs of indices into `views` that are likely to overlap, even where a pose is wrong."""
    count, order = len(views), sort_view_indices(views)
    offsets = range(1, count) if count <= MAX_EXHAUSTIVE_VIEWS else NAME_OFFSETS
    pairs = [(order[index], order[index + offset]) for offset in offsets for index in range(count - offset)]
    if count > MAX_EXHAUSTIVE_VIEWS:
        offset = OFFSET_GROWTH
        while offset < count:
            pairs += [(order[index], order[index + offset]) for index in range(0, count - offset, offset // 2)]
            offset *= OFFSET_GROWTH
        histograms = np.sqrt(np.stack([view.compute_word_histogram() for view in views]))
        histograms -= histograms.mean(0)
        histograms /= np.maximum(np.linalg.norm(histograms, axis=1, keepdims=True), 1e-6)
        for vectors in (embed_poses(stack_poses(view.frame for view in views)), histograms):
            neighbors = find_nearest_neighbors(views, vectors, NEIGHBOR_COUNT)
            pairs += [(index, neighbor) for index, row in enumerate(neighbors.tolist()) for neighbor in row]
    return sorted({(min(pair), max(pair)) for pair in pairs})


def find_nearest_neighbors(views: Sequence[ViewFeatures], vectors: np.ndarray, count: int) -> np.ndarray:
    """Return, for each of `views`, the indices of the `count` others in its block whose `vectors` are nearest."""
    neighbors = np.empty((len(views), count), int)
    for block in np.array_split(sort_view_indices(views), -(-len(views) // BLOCK_SIZE)):
        centered = torch.from_numpy(vectors[block] - np.median(vectors[block], axis=0))
        distances = torch.cdist(centered, centered).fill_diagonal_(torch.inf)
        neighbors[block] = block[distances.topk(count, largest=False).indices.numpy()]
    return neighbors


def match_view_pair(views: Sequence[ViewFeatures], first: int, second: int) -> ViewPair | None:
    """Match `views[first]` with `views[second]`, or return None if no rigid motion explains enough matches."""
    first_view, second_view = views[first], views[second]
    if min(len(first_view.pixels), len(second_view.pixels)) < MIN_INLIERS:
        return None
    similarity = (
        torch.from_numpy(first_view.compute_unit_descriptors())
        @ torch.from_numpy(second_view.compute_unit_descriptors()).T
    )
    first_keypoints, second_keypoints = _find_mutual_matches(similarity.numpy())
    # SIFT repeats a keypoint for each of its dominant orientations.
    _, unique = np.unique(first_view.pixels[first_keypoints] @ (1, 1j), return_index=True)
    first_keypoints, second_keypoints = first_keypoints[unique], second_keypoints[unique]
    first_pixels, second_pixels = first_view.pixels[first_keypoints], second_view.pixels[second_keypoints]
    moves = np.linalg.norm(first_pixels - second_pixels, axis=1) >= MIN_DISPLACEMENT
    if moves.sum() < MIN_INLIERS:
        return None
    _, inliers = cv2.findFundamentalMat(
        first_pixels[moves], second_pixels[moves], cv2.FM_RANSAC, RANSAC_THRESHOLD, 0.99, 200
    )
    if inliers is None or np.count_nonzero(inliers) < MIN_INLIERS:
        return None
    return ViewPair(first, second, first_keypoints[moves], second_keypoints[moves], inliers.ravel() > 0)


def _find_mutual_matches(similarity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of mutual nearest neighbors that pass the ratio test. Overwrites `similarity`."""
    rows, columns = np.arange(len(similarity)), similarity.argmax(1)
    best = similarity[rows, columns]
    is_mutual = best >= similarity.max(0)[columns]
    similarity[rows, columns] = -1
    # Between unit vectors, the squared distance is 2 (1 - cosine).
    is_kept = is_mutual & (1 - best < LOWE_RATIO**2 * (1 - similarity.max(1)))
    return rows[is_kept], columns[is_kept]
