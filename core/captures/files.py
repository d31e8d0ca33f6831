"""Locates a frame's image, mask and depth files, and their downscaled copies."""

from pathlib import Path, PurePosixPath

# nerfstudio, LLFF and Mip-NeRF 360 store downscaled copies in images_2, masks_2, depths_2 and so on.
DOWNSCALE_FACTORS = (2, 4, 8)
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp")


def to_posix_path(name: str) -> PurePosixPath:
    """Parse a path from a capture's file, which may use backslashes."""
    return PurePosixPath(name.replace("\\", "/"))


def find_file(directory: Path, name: str, kind: str = "images") -> tuple[Path, int] | None:
    """Return the file `name` under `directory`, or else its largest downscaled copy, with the downscale factor.

    A copy is in `KIND_2` in place of a parent directory called `kind`, or directly in `directory / KIND_2`.
    """
    relative = to_posix_path(name)
    if (directory / relative).is_file():
        return directory / relative, 1
    parts = relative.parts
    if kind in parts[:-1]:
        parents, children = parts[: parts.index(kind)], parts[parts.index(kind) + 1 :]
    else:
        parents, children = (), parts[-1:]
    copies = ((directory.joinpath(*parents, f"{kind}_{factor}", *children), factor) for factor in DOWNSCALE_FACTORS)
    return next((copy for copy in copies if copy[0].is_file()), None)


def find_image(directory: Path, name: str) -> Path | None:
    """Return the image `name` under `directory`, or else its largest downscaled copy."""
    match = find_file(directory, name)
    return match[0] if match else None


def find_image_directory(directory: Path) -> Path | None:
    """Return `directory / images`, or else the downscaled copy of it that has the largest images."""
    names = ("images", *(f"images_{factor}" for factor in DOWNSCALE_FACTORS))
    return next((directory / name for name in names if (directory / name).is_dir()), None)


def find_mask(directory: Path, image_name: str) -> Path | None:
    """Return the mask of `images/a.jpg` under `directory`: `masks/a.jpg.png`, `masks/a.png` or `masks/a.jpg`."""
    relative = to_posix_path(image_name)
    names = dict.fromkeys((f"{relative}.png", str(relative.with_suffix(".png")), str(relative)))
    matches = (find_file(directory, f"masks/{name}", "masks") for name in names)
    return next((match[0] for match in matches if match), None)


def list_images(directory: Path, pattern: str = "*") -> list[Path]:
    """Return the image files under `directory` that match the glob `pattern`, sorted, without hidden files."""
    paths = directory.glob(pattern)
    return sorted(path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."))
