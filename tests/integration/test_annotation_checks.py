"""The test suite itself checks the source's function annotations."""

import os

import pytest
import torch

import core
from tests.helpers.type_checking import AnnotationWarning


@pytest.mark.skipif("JAXTYPING_DISABLE" in os.environ, reason="annotation checks are disabled")
def test_mismatched_axes_are_reported():
    values = torch.ones(2, 3)
    assert core.masked_mean(values, values > 0) == 1
    with pytest.warns(AnnotationWarning, match="masked_mean, mask"):
        core.masked_mean(values, torch.ones(1, 3, dtype=torch.bool))
