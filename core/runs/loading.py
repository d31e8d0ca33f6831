"""Loads the trained architecture of a run."""

from pathlib import Path

from core.errors import UserError
from core.models.scene_model import SceneModel
from core.registry.lookup import Registry
from core.runs.directory import Run


def load_scene_model(run: str | Path, *, device: str = "auto", registry: Registry | None = None) -> SceneModel:
    """Return the trained architecture of `run` on `device`. Its `encode` method turns `Views` into a state.

    `run` is a run directory, or the name of a bundled run such as "pretrained".
    """
    model = Run(run, registry=registry or Registry()).load_model(device=device)
    if not isinstance(model, SceneModel):
        raise UserError(f"{run} trained the model '{model.name}', which builds no 3D state.")
    return model
