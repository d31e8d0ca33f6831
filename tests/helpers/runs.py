"""Accessors for run directories."""

from safetensors.torch import load_file


def load_run_weights(run):
    return load_file(run / "model.safetensors")
