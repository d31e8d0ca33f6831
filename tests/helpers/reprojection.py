"""Builders of reprojection inputs."""

from core import GeometryRecord
from tests.helpers.latents import make_record


def make_reprojection_inputs(views, targets, sources):
    target, context = (
        views.map(lambda tensor, indices=indices: tensor[:, indices]) for indices in (targets, sources)
    )
    geometry = GeometryRecord(depth=target.depth, context_depth=context.depth)
    return make_record(
        target.views.images, target.views.cameras, context.views.images, context.views.cameras, geometry=geometry
    )
