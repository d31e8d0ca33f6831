"""The precision and recall of the unobserved class, against exact ray casting. Run with -s to print them."""

import attrs
import pytest
import torch

import core
from core.auditing.viewpoints import ORBIT_AXES, compute_orbit_pose
from core.geometry import get_valid_depth
from core.records.rendering import Support
from plugins.datasets.scenes import KINDS, generate_scene
from tests.helpers.support import make_exact_state

IMAGE_SIZE, STRIDE = (240, 320), 5


def make_context(scene, cameras):
    """Render exact depth, with the sky on a distant plane."""
    views = scene.render_radiance(cameras)
    depth, valid_mask = get_valid_depth(views)
    images = core.Views(views.views.images.clamp(0, 1), cameras)
    return core.LabelledViews(images, depth.where(valid_mask, 50 * depth[valid_mask].median()))


def count_pixels(kind, seed):
    """Return the numbers of true positives, predictions and positives, over three orbited views."""
    scene, cameras = generate_scene(kind, seed, 8, IMAGE_SIZE)
    context = make_context(scene, cameras.select([2, 3, 4, 5]))
    state, counts = make_exact_state(context), torch.zeros(3)
    for view_index, direction in ((0, "to the left of"), (1, "above"), (3, "to the right of")):
        camera = state.context_cameras.select([view_index])
        distance = float(context.depth[0, view_index].median())
        pose = compute_orbit_pose(camera.camera_to_world[0, 0].double(), distance, ORBIT_AXES[direction])
        camera = attrs.evolve(camera, camera_to_world=pose[None, None])
        support = core.render(state, camera, ["support"]).support[
            0, 0, STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE
        ]

        camera = camera.resized(*support.shape)
        depth, valid_mask = get_valid_depth(scene.render_radiance(camera))
        points = core.unproject(camera, depth)[0, 0].flatten(1).T
        expected = ~scene.compute_visibility(points, state.context_cameras).any(0).view_as(support)
        actual = support == Support.UNOBSERVED
        counts += torch.stack([actual & expected, actual, expected])[:, valid_mask[0, 0]].sum(1)
    return counts


@pytest.mark.slow
def test_unobserved_matches_ray_casting():
    counts = {kind: count_pixels(kind, seed=3) for kind in KINDS}
    counts["all"] = total = sum(counts.values())
    for kind, (true_count, predicted_count, positive_count) in counts.items():
        print(f"{kind}: precision {true_count / predicted_count:.2f}, recall {true_count / positive_count:.2f}")
    precision, recall = total[0] / total[1:]
    # These bounds catch a regression. The goal, 0.9 for both, is not reached.
    assert precision > 0.75
    assert recall > 0.85
