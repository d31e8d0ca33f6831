"""The pairs that are matched."""

import numpy as np

from core.reconstruction.pair_selection import select_image_pairs


def test_few_images_are_matched_exhaustively():
    assert select_image_pairs(3, None) == [(0, 1), (0, 2), (1, 2)]


def test_shuffled_neighbors_are_retrieved_with_a_linear_pair_count():
    generator, count = np.random.default_rng(0), 100
    landmarks, positions = generator.normal(size=(20 * count, 32)).astype(np.float32), generator.permutation(count)
    pairs = select_image_pairs(count, lambda index: np.roll(landmarks, -20 * positions[index], 0)[:80])
    distances = [abs(positions[first] - positions[second]) for first, second in pairs]
    assert distances.count(1) + distances.count(count - 1) == count
    assert len(pairs) <= 11 * count


def test_images_without_features_are_paired_in_sequence():
    pairs = select_image_pairs(40, lambda index: np.zeros((0, 128), np.float32))
    assert {(index, index + 1) for index in range(39)} <= set(pairs)
