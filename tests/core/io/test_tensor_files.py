"""Tensor files agree with the safetensors library, and their checksums detect every flipped byte."""

import pytest
import safetensors.torch
import torch

from core.errors import UserError
from core.io import find_tensor_file_error, load_tensors, save_tensors, write_tensor_output
from core.io.tensor_files import DTYPE_NAMES


def test_the_safetensors_library_reads_every_dtype_and_layout(tmp_path):
    values = torch.arange(24.0).reshape(2, 3, 4)
    tensors = {str(dtype): values[0, :, :3].to(dtype) for dtype in DTYPE_NAMES}
    tensors |= {"transposed": values.mT, "shared": values[1], "scalar": values[1, 1, 1], "empty": values[:0]}
    tensors |= {
        "strided": values[1:, 0, 0],
        "expanded": values[0, 0, 1].expand(3),
        "größe": values.requires_grad_(),
    }
    save_tensors(tmp_path / "file", "weights", tensors, step=3)
    loaded, header = load_tensors(tmp_path / "file", "weights")
    assert header == {"content": "weights", "format_version": 1, "step": 3}
    for actual in (loaded, safetensors.torch.load_file(tmp_path / "file")):
        torch.testing.assert_close(actual, tensors, rtol=0, atol=0)


def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    path, tensors = tmp_path / "file", {"a": torch.arange(3.0), "b": torch.tensor([[1, 2]])}
    save_tensors(path, "weights", tensors, step=3)
    content, undetected_count = path.read_bytes(), 0
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        if find_tensor_file_error(path, "weights") is None:
            undetected_count += 1
            loaded, header = load_tensors(path, "weights")
            torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
            assert header["step"] == 3
    # Only the metadata key of the checksums is not itself protected.
    assert undetected_count <= len("scene_state_checksums")


def test_a_tensor_output_replaces_only_a_file_of_the_same_content(tmp_path):
    def write_state(name):
        with write_tensor_output(tmp_path / name, "state") as staged_path:
            save_tensors(staged_path, "state", {"a": torch.ones(1)})

    save_tensors(tmp_path / "state", "state", {"a": torch.zeros(1)})
    save_tensors(tmp_path / "weights", "weights", {"a": torch.zeros(1)})
    write_state("state")
    with pytest.raises(UserError, match="weights exists"):
        write_state("weights")
    assert load_tensors(tmp_path / "state", "state")[0]["a"] == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["state", "weights"]
