"""The 3D network's CPU convolution."""

import pytest
import torch

from core.networks.refiner import Convolution


@pytest.mark.parametrize("size", [1, 2, 5, 8])
def test_the_split_convolution_equals_conv3d(size):
    convolution, features = Convolution(3), torch.randn(1, 3, size, 4, 3)
    expected = torch.nn.functional.conv3d(features, convolution.weight, convolution.bias, padding=1)
    torch.testing.assert_close(convolution(features), expected)
