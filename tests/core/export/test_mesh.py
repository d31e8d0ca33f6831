import json
import struct

import attrs
import numpy as np
import pytest
import torch
import trimesh

import core
from core.export import export_glb
from tests.helpers.cli import assert_cli_fails, assert_cli_succeeds
from tests.helpers.geometry import make_rotation
from tests.helpers.meshes import CENTER, RADIUS, make_orbit_cameras, make_sphere_state


def read_vertex_properties(path):
    return trimesh.load(path, process=False).metadata["_ply_raw"]["vertex"]["data"]


def read_glb_attributes(path):
    """Return the JSON document and the float32 vertex attributes, following the glTF 2.0 specification."""
    content = path.read_bytes()
    (json_length,) = struct.unpack_from("<I", content, 12)
    document, buffer, attributes = json.loads(content[20 : 20 + json_length]), content[28 + json_length :], {}
    for name, index in document["meshes"][0]["primitives"][0]["attributes"].items():
        accessor = document["accessors"][index]
        view = document["bufferViews"][accessor["bufferView"]]
        assert accessor["componentType"] == 5126
        values = np.frombuffer(buffer, "<f4", view["byteLength"] // 4, view["byteOffset"])
        attributes[name] = values.reshape(accessor["count"], -1)
    return document, attributes


def test_trimesh_reads_ply_in_world_coordinates(sphere_path, tmp_path):
    assert_cli_succeeds("export", sphere_path, "--out", tmp_path / "mesh.ply")
    mesh = trimesh.load(tmp_path / "mesh.ply", process=False)
    offsets = mesh.vertices - CENTER
    # The isosurface lies where rays terminate, which is within half a voxel.
    radii = np.linalg.norm(offsets, axis=1)
    np.testing.assert_allclose(radii, RADIUS, atol=0.0025)
    # A positive volume means that the faces point outwards.
    assert trimesh.Trimesh(offsets, mesh.faces).volume == pytest.approx(4 / 3 * np.pi * radii.mean() ** 3, rel=0.02)

    right_mask, left_mask = offsets[:, 0] > 0.01, offsets[:, 0] < -0.01
    properties = read_vertex_properties(tmp_path / "mesh.ply")
    assert (mesh.visual.vertex_colors[right_mask, :3] == (255, 0, 0)).all()
    assert (mesh.visual.vertex_colors[left_mask, :3] == (0, 0, 255)).all()
    np.testing.assert_allclose(properties["confidence"][right_mask], 1, atol=1e-5)
    np.testing.assert_allclose(properties["confidence"][left_mask], 0, atol=1e-5)
    assert (properties["support"][right_mask & (offsets[:, 2] < -0.02)] == 2).all()
    assert (properties["support"][left_mask & (offsets[:, 2] < -0.02)] == 1).all()
    assert (properties["support"][(offsets[:, 2] > 0.02)] == 0).all()


@pytest.mark.parametrize(("name", "limit"), [("confidence", 0.9), ("support", 1), ("support", 2)])
def test_point_cloud_is_filtered(sphere_path, tmp_path, name, limit):
    assert_cli_succeeds("export", sphere_path, "--out", tmp_path / "all.ply")
    assert_cli_succeeds("export", sphere_path, "--out", tmp_path / "points.ply", "--points", f"--min-{name}", limit)
    assert isinstance(trimesh.load(tmp_path / "points.ply"), trimesh.PointCloud)
    values, unfiltered = (read_vertex_properties(tmp_path / file)[name] for file in ("points.ply", "all.ply"))
    assert values.min() >= limit > unfiltered.min()
    assert len(values) == pytest.approx((unfiltered >= limit).sum(), rel=0.05)


def test_surface_outside_context_views_needs_whole():
    state = make_sphere_state(make_orbit_cameras([0], focal=300))
    assert 0 < len(core.extract_surface(state).faces) < len(core.extract_surface(state, whole=True).faces) / 2


def test_glb_keeps_distant_world_coordinates(sphere_path, tmp_path):
    assert_cli_succeeds("export", sphere_path, "--out", tmp_path / "mesh.glb")
    mesh, expected = trimesh.load_mesh(tmp_path / "mesh.glb"), core.extract_surface(core.load_state(sphere_path))
    np.testing.assert_allclose(mesh.vertices, expected.vertices, rtol=0, atol=1e-7)
    np.testing.assert_array_equal(mesh.faces, expected.faces)
    attributes = read_glb_attributes(tmp_path / "mesh.glb")[1]
    np.testing.assert_array_equal(attributes["_SUPPORT"][:, 0], expected.support)
    np.testing.assert_array_equal(attributes["_CONFIDENCE"][:, 0], expected.confidence)


def test_glb_colors_are_linear_and_unlit(tmp_path):
    state = make_sphere_state()
    color = torch.tensor([0.5, 0.02, 1]).view(1, 3, 1, 1, 1).expand_as(state.color)
    export_glb(attrs.evolve(state, color=color), tmp_path / "mesh.glb")
    document, attributes = read_glb_attributes(tmp_path / "mesh.glb")
    np.testing.assert_allclose(attributes["COLOR_0"] / [0.21404, 0.02 / 12.92, 1], 1, rtol=1e-4)
    material = document["materials"][document["meshes"][0]["primitives"][0]["material"]]
    assert list(material["extensions"]) == document["extensionsUsed"] == ["KHR_materials_unlit"]


def test_upright_glb_has_image_up_along_y(tmp_path):
    cameras = make_orbit_cameras([0, 1, 2])
    poses, rotation = cameras.camera_to_world.clone(), make_rotation(5)
    poses[..., :3, :3] = rotation @ cameras.rotation
    poses[..., :3, 3] = (cameras.position - torch.tensor(CENTER)) @ rotation.T + torch.tensor(CENTER)
    state = make_sphere_state(attrs.evolve(cameras, camera_to_world=poses))
    surface = export_glb(state, tmp_path / "mesh.glb", upright=True)
    expected = (surface.vertices - CENTER) @ -rotation[:, 1].numpy()
    np.testing.assert_allclose(trimesh.load_mesh(tmp_path / "mesh.glb").vertices[:, 1], expected, atol=1e-3)


@pytest.mark.parametrize("name", ["mesh.ply", "mesh.glb"])
def test_export_replaces_only_its_own_output(sphere_path, tmp_path, name):
    assert_cli_succeeds("export", sphere_path, "--out", tmp_path / name)
    size = (tmp_path / name).stat().st_size
    assert_cli_succeeds("export", sphere_path, "--out", tmp_path / name, "--min-support", 1)
    assert (tmp_path / name).stat().st_size < size
    (tmp_path / f"user_{name}").write_text("user data")
    assert "not written by" in assert_cli_fails("export", sphere_path, "--out", tmp_path / f"user_{name}")
    assert (tmp_path / f"user_{name}").read_text() == "user data"


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, ["mesh.obj"], "must end in .ply"),
        ({}, ["mesh.glb", "--points"], "--points needs"),
        ({}, ["mesh.ply", "--upright"], "--upright needs"),
        ({}, ["mesh.ply", "--splats"], "cannot be converted to splats"),
        ({}, ["mesh.ply", "--min-support", 2], "No surface has"),
        ({"evidence": None}, ["mesh.ply", "--min-confidence", 0.5], "no confidence"),
        ({"evidence": None}, ["mesh.glb", "--min-support", 1], "no support"),
        ({"density_logits": torch.full((1, 18, 16, 20), -3.0)}, ["mesh.ply"], "no surface"),
    ],
)
def test_invalid_export_writes_nothing(tmp_path, changes, arguments, message):
    core.save_state(attrs.evolve(make_sphere_state(), **changes), tmp_path / "state.safetensors")
    name, *flags = arguments
    assert message in assert_cli_fails("export", tmp_path / "state.safetensors", "--out", tmp_path / name, *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["state.safetensors"]
