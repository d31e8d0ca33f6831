"""Wan's classes from diffusers, which only the `video` extra installs."""

from pathlib import Path
from typing import Any

from core.errors import UserError
from core.extras import import_extra


def import_wan_class(name: str) -> Any:
    """Return the diffusers model class `name`."""
    return getattr(import_extra("diffusers", "video"), name)


def load_pretrained(name: str, source: str, part: str) -> Any:
    """Load the component `part` of the pipeline `source`, a hub name or directory, as the class `name`.

    A directory may also contain that component alone.
    """
    directory, model_class = Path(source).expanduser(), import_wan_class(name)
    location = str(directory) if directory.is_dir() else source
    subfolder = None if (directory / "config.json").is_file() else part
    try:
        # Given another class's config, diffusers would build the default model, which has 14 billion parameters.
        if (actual_name := model_class.load_config(location, subfolder=subfolder).get("_class_name")) != name:
            raise UserError(f"options.{part} must name a diffusers {name}, but '{source}' contains {actual_name}.")
        model, loading_info = model_class.from_pretrained(
            location, subfolder=subfolder, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot load options.{part} from '{source}': {error}") from None
    if missing_keys := loading_info["missing_keys"]:
        raise UserError(f"The {part} in '{source}' lacks the weight {min(missing_keys)}.")
    return model
