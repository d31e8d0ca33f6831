"""Parses the lens fields of transforms.json."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from core.captures.lens import Lens, build_lens, require_image_size

PERSPECTIVE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
FISHEYE_MODEL = "OPENCV_FISHEYE"
# instant-ngp selects these projections by key.
UNSUPPORTED_PROJECTIONS = {
    "latlong": "latlong",
    "equirectangular": "equirectangular",
    "orthographic": "orthographic",
    **{f"ftheta_p{index}": "f-theta" for index in range(5)},
}
FOCAL_KEYS = ("x_fov", "fl_x", "camera_angle_x", "y_fov", "fl_y", "camera_angle_y")
DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")


def parse_lens(
    shared: Mapping[str, Any], entry: Mapping[str, Any], get_image_size: Callable[[], tuple[int, int]]
) -> Lens:
    """Return the lens of the frame `entry`, whose fields override the top-level ones in `shared`.

    `get_image_size` returns (height, width), and is called if neither level has `w` and `h`.
    """
    levels = [_normalize_fields(level) for level in (shared, entry)]
    if any(all(level.keys() & keys for level in levels) for keys in (FOCAL_KEYS[:3], FOCAL_KEYS[3:])):
        # A frame that overrides one focal length replaces both, in whichever form either level gives them.
        levels[0] = {key: value for key, value in levels[0].items() if key not in FOCAL_KEYS}
    values = levels[0] | levels[1]
    for key in ("fl_x", "fl_y", "cx", "cy"):
        if key not in values and any(level.get(key, 0) is None for level in (shared, entry)):
            raise ValueError(f"{key} is null. Give a number, or omit it to get the default.")
    for key, projection in UNSUPPORTED_PROJECTIONS.items():
        if values.get(key, False) is not False:
            raise ValueError(
                f"`{key}` selects the {projection} projection, which is not supported. "
                "Convert the images to perspective or OpenCV fisheye views."
            )

    if "w" in values and "h" in values:
        height, width = round(parse_number(values, "h")), round(parse_number(values, "w"))
    else:
        height, width = get_image_size()
    require_image_size(height, width)
    fx, fy = _parse_focal_length(values, "x", width), _parse_focal_length(values, "y", height)
    if not (fx or fy):
        raise ValueError("the focal length is missing. Give fl_x in pixels, or camera_angle_x in radians.")
    cx, cy = parse_number(values, "cx", width / 2), parse_number(values, "cy", height / 2)
    return build_lens((fx or fy, fy or fx, cx, cy), height, width, *_parse_distortion(values))


def _normalize_fields(level: Mapping[str, Any]) -> dict[str, Any]:
    """Drop nulls, and expand `distortion_params` into its named coefficients."""
    values = {key: value for key, value in level.items() if value is not None}
    if (coefficients := values.get("distortion_params")) is None:
        return values
    if not (isinstance(coefficients, list) and len(coefficients) == len(DISTORTION_KEYS)):
        raise ValueError(f"distortion_params must list {', '.join(DISTORTION_KEYS)}.")
    return values | dict(zip(DISTORTION_KEYS, coefficients, strict=True))


def _parse_focal_length(values: Mapping[str, Any], axis: str, side_length: int) -> float:
    """Return the focal length along `axis` in pixels, or 0 if none is given."""
    if (key := f"{axis}_fov") in values:
        angle = math.radians(parse_number(values, key))
    elif f"fl_{axis}" in values:
        return parse_number(values, f"fl_{axis}")
    elif (key := f"camera_angle_{axis}") in values:
        angle = parse_number(values, key)
    else:
        return 0
    if not 0 < angle < math.pi:
        raise ValueError(
            f"{key} is {values[key]}, not a field of view. camera_angle is in radians, fov in degrees."
        )
    return side_length / 2 / math.tan(angle / 2)


def _parse_distortion(values: Mapping[str, Any]) -> tuple[tuple[float, ...], bool, float]:
    """Return the `distortion`, `fisheye` and `r8_coefficient` fields of a `Lens`."""
    model = values.get("camera_model", "OPENCV")
    if model not in (*PERSPECTIVE_MODELS, FISHEYE_MODEL):
        raise ValueError(
            f"camera_model {model!r} is not one of {', '.join(PERSPECTIVE_MODELS)} or {FISHEYE_MODEL}."
        )
    k1, k2, k3, k4, p1, p2 = (parse_number(values, key, 0) for key in DISTORTION_KEYS)
    if model == FISHEYE_MODEL or values.get("is_fisheye"):
        return (k1, k2, k3, k4), True, 0
    return (k1, k2, p1, p2, k3), False, k4


def parse_number(values: Mapping[str, Any], key: str, default: float = math.nan) -> float:
    """Return `values[key]`, or `default` if it is absent or null. Raise `ValueError` unless that is finite."""
    try:
        number = float(default if values.get(key) is None else values[key])
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{key} must be a finite number, got {values.get(key)!r}.")
    return number
