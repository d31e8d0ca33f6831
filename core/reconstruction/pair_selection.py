"""Selects a number of image pairs to match that is linear in the number of images."""

from collections.abc import Callable
from itertools import combinations

import numpy as np
from jaxtyping import Float
from scipy.cluster.vq import kmeans2, vq

# Each image is paired with this many that follow it, and with this many of the most similar others.
SEQUENTIAL_COUNT, RETRIEVED_COUNT = 3, 8
WORD_COUNT, MAX_TRAINING_DESCRIPTORS = 32, 20_000

type DescriptorReader = Callable[[int], Float[np.ndarray, "feature channel"]]


def select_image_pairs(image_count: int, read_descriptors: DescriptorReader) -> list[tuple[int, int]]:
    """Return sorted index pairs. `read_descriptors` returns the local descriptors of the image with an index."""
    if image_count - 1 <= 2 * SEQUENTIAL_COUNT + RETRIEVED_COUNT:
        return list(combinations(range(image_count), 2))
    embeddings, indices = _compute_vlad_embeddings(image_count, read_descriptors), np.arange(image_count)
    sequential_mask = np.abs(indices[:, None] - indices) <= SEQUENTIAL_COUNT
    similarity = np.where(sequential_mask, -np.inf, embeddings @ embeddings.T)
    pair_mask = sequential_mask.copy()
    pair_mask[indices[:, None], np.argsort(-similarity, axis=1, kind="stable")[:, :RETRIEVED_COUNT]] = True
    return [(first, second) for first, second in np.argwhere(np.triu(pair_mask | pair_mask.T, 1)).tolist()]


def _compute_vlad_embeddings(
    image_count: int, read_descriptors: DescriptorReader
) -> Float[np.ndarray, "image embedding"]:
    """Return intra-normalized VLAD vectors (Arandjelovic and Zisserman, 2013) on the images' own vocabulary."""
    generator, sample_count = np.random.default_rng(0), MAX_TRAINING_DESCRIPTORS // image_count
    samples = np.concatenate(
        [generator.permutation(read_descriptors(index))[:sample_count].copy() for index in range(image_count)]
    )
    if len(samples) < WORD_COUNT:
        return np.zeros((image_count, 1))
    words = kmeans2(samples, WORD_COUNT, minit="points", rng=generator)[0]
    embeddings = np.zeros((image_count, *words.shape), np.float32)
    for index, residuals in enumerate(embeddings):
        if len(descriptors := read_descriptors(index)):
            labels = vq(descriptors, words)[0]
            np.add.at(residuals, labels, descriptors - words[labels])
    return _normalize_rows(_normalize_rows(embeddings).reshape(image_count, -1))


def _normalize_rows(values: Float[np.ndarray, "*batch channel"]) -> Float[np.ndarray, "*batch channel"]:
    return np.asarray(values / np.linalg.norm(values, axis=-1, keepdims=True).clip(min=1e-12))
