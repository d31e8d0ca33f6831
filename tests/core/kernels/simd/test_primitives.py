"""Each compiled SIMD primitive against NumPy."""

import numba
import numpy as np
import pytest
import torch
from numba.core.errors import TypingError

from core.kernels import inlined
from core.kernels.simd import (
    LANE_INDICES,
    SIMD_WIDTH,
    add_float4,
    add_to,
    copy_with_simd_padding,
    exp,
    floor,
    gather,
    gather_float4,
    get_warp_lane,
    get_warp_size,
    load,
    load_like,
    pad_to_simd_width,
    reduce_add,
    reduce_any,
    reduce_warp_min,
    reduce_warp_sum,
    sqrt,
    store,
    store_float4,
    sync_warp,
    to_int32,
    where,
)

SPECIAL_VALUES = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-40, 1, -1])


def draw_floats(seed, *shape):
    return np.random.default_rng(seed).normal(0, 5, shape).astype(np.float32)


@inlined
def apply_operators(a, b):
    accumulator = a
    accumulator += b
    accumulator *= b
    accumulator -= a
    one, zero = np.float32(1), np.float32(0)
    return (
        *(a + b, a - b, a * b, a / b, np.float32(2) - a, a / np.float32(4), accumulator, abs(a), floor(a), sqrt(a)),
        *(where(a < b, a, b), where(a <= b, one, zero), where(a > b, one, zero), where(a >= b, one, zero)),
        *(where((a > zero) & (b > zero), one, zero), where((a > zero) | (b > zero), one, zero)),
    )


@numba.njit
def run_operators(a, b, vector_output, scalar_output):
    for row, result in enumerate(apply_operators(load(a, 0), load(b, 0))):
        store(vector_output, row * SIMD_WIDTH, result)
    for lane in range(SIMD_WIDTH):
        for row, result in enumerate(apply_operators(load_like(a, lane, lane), load_like(b, lane, lane))):
            store(scalar_output, row * SIMD_WIDTH + lane, result)


@np.errstate(all="ignore")
def test_float_operators_match_numpy_on_vectors_and_scalars():
    for seed in range(20):
        a, b = draw_floats(seed, 2, SIMD_WIDTH)
        a[:8], b[:4], b[-1] = SPECIAL_VALUES, np.roll(SPECIAL_VALUES, seed)[:4], a[-1]
        expected = [
            *(a + b, a - b, a * b, a / b, 2 - a, a / 4, (a + b) * b - a, np.abs(a), np.floor(a), np.sqrt(a)),
            *(np.where(a < b, a, b), a <= b, a > b, a >= b, (a > 0) & (b > 0), (a > 0) | (b > 0)),
        ]
        outputs = np.empty((2, len(expected), SIMD_WIDTH), np.float32)
        run_operators(a, b, *outputs)
        for actual in outputs:
            np.testing.assert_allclose(actual, np.float32(expected), rtol=1e-6, atol=1e-5)


def test_exp_has_float32_accuracy_over_its_domain():
    @numba.njit
    def run(values, vector_output, scalar_output):
        for offset in range(0, len(values), SIMD_WIDTH):
            store(vector_output, offset, exp(load(values, offset)))
        for offset in range(len(values)):
            scalar_output[offset] = exp(values[offset])

    values = np.linspace(-80, 80, 1000 * SIMD_WIDTH, dtype=np.float32)
    outputs = np.empty((2, len(values)), np.float32)
    run(values, *outputs)
    # Rounding the argument reduction to float32 costs up to 80 * 2**-24.
    np.testing.assert_allclose(outputs / np.exp(np.float64(values)), 1, atol=5e-6)


def test_integer_operators_match_numpy():
    @numba.njit
    def run(floats, integers, output):
        truncated, other = to_int32(load(floats, 0)), load(integers, 0)
        store(output, 0, truncated * 3 + other)
        store(output, SIMD_WIDTH, where(load(floats, 0) > load(LANE_INDICES, 0), truncated * other, other))

    floats, integers = 3 * draw_floats(0, SIMD_WIDTH), np.int32(draw_floats(1, SIMD_WIDTH))
    run(floats, integers, output := np.empty((2, SIMD_WIDTH), np.int32))
    truncated = np.int32(floats)
    expected = [3 * truncated + integers, np.where(floats > np.arange(SIMD_WIDTH), truncated * integers, integers)]
    np.testing.assert_array_equal(output, expected)


def test_reductions_match_numpy():
    @numba.njit
    def run(values, threshold):
        a, b, c, d = load(values[0], 0), load(values[1], 0), load(values[2], 0), load(values[3], 0)
        sums = reduce_add((a, b, c, d)) + reduce_add((b, a)) + reduce_add((c,)) + reduce_add((values[0, 0],))
        return sums, reduce_any(a > threshold), reduce_any(values[0, 0] > threshold)

    for lane in range(SIMD_WIDTH):
        values = draw_floats(lane, 4, SIMD_WIDTH)
        values[0, lane] = 100
        sums, is_any_above, is_first_above = run(values, np.float32(99))
        np.testing.assert_allclose(sums, [*values.sum(1)[[0, 1, 2, 3, 1, 0, 2]], values[0, 0]], atol=1e-4)
        assert (is_any_above, is_first_above) == (True, lane == 0)
        assert not run(values, np.float32(100))[1]


def test_unaligned_stores_touch_only_their_elements():
    @numba.njit
    def run(source, target):
        store(target, 1, load(source, 3))
        add_to(target, 10, load_like(source, 7, load(source, 0)))
        add_to(target, 30, source[0, 0])

    source, target = draw_floats(0, 2, 2, SIMD_WIDTH)
    expected = target.flatten()
    expected[1:17] = source.ravel()[3:19]
    expected[10:26] += source.ravel()[7:23]
    expected[30] += source[0, 0]
    run(source, target)
    np.testing.assert_array_equal(target.ravel(), expected)


@inlined
def move_float4s(indices, lane, table, gathered, stored, added):
    values = gather_float4(table, indices, 2)
    for component in range(4):
        store(gathered, component * SIMD_WIDTH + lane, values[component])
    store(gathered, 4 * SIMD_WIDTH + lane, gather(table, indices))
    store_float4(stored, indices, 1, values)
    add_float4(added, indices, 1, values)


def test_gathers_and_scatters_match_numpy_with_colliding_lanes():
    @numba.njit
    def run(indices, table, gathered, stored, added):
        move_float4s(load(indices, 0), 0, table, gathered[0], stored[0], added[0])
        for lane in range(SIMD_WIDTH):
            move_float4s(indices[lane], lane, table, gathered[1], stored[1], added[1])

    for seed in range(10):
        table, indices = draw_floats(seed, 12, 4), np.random.default_rng(seed).integers(10, size=16, dtype=np.int32)
        gathered, (stored, added) = np.empty((2, 5, SIMD_WIDTH), np.float32), np.ones((2, 2, 12, 4), np.float32)
        run(indices, table, gathered, stored, added)
        expected_stored, expected_added = np.ones((2, 12, 4), np.float32)
        expected_stored[indices + 1] = table[indices + 2]
        np.add.at(expected_added, indices + 1, table[indices + 2])
        np.testing.assert_array_equal(gathered, [[*table[indices + 2].T, table.ravel()[indices]]] * 2)
        np.testing.assert_array_equal(stored, [expected_stored] * 2)
        np.testing.assert_array_equal(added, [expected_added] * 2)


def test_a_cpu_is_a_warp_of_one_thread():
    @numba.njit
    def run(value):
        sync_warp()
        return get_warp_lane(), get_warp_size(), reduce_warp_min(-7), reduce_warp_sum(value)

    assert run(np.float32(2.5)) == (0, 1, -7, 2.5)


@pytest.mark.parametrize("array", [np.zeros(32), np.zeros(32, np.int64), np.zeros(32, np.float32)[::2]])
def test_other_dtypes_and_strided_arrays_are_typing_errors(array):
    with pytest.raises(TypingError, match="C-contiguous array of float32 or int32"):
        numba.njit(lambda values: reduce_add((load(values, 0),)))(array)


def test_bounds_checking_covers_the_whole_vector():
    @numba.njit(boundscheck=True)
    def run(values, offset, index):
        return reduce_add((load(values, offset),)), gather_float4(values, index, 1)

    values = np.ones(20, np.float32)
    assert run(values, 4, 3) == ((16,), (1, 1, 1, 1))
    for offset, index in ((5, 0), (-1, 0), (0, 4), (0, -2)):
        with pytest.raises(IndexError, match="out of bounds"):
            run(values, offset, index)


@pytest.mark.parametrize("pad", [copy_with_simd_padding, pad_to_simd_width])
@pytest.mark.parametrize(("size", "padded_size"), [(1, 16), (16, 16), (17, 32)])
def test_padding_appends_zeros(pad, size, padded_size):
    values = draw_floats(0, 3, size)
    np.testing.assert_array_equal(pad(torch.from_numpy(values)), np.pad(values, ((0, 0), (0, padded_size - size))))
