"""Frame selection and extraction, on videos that ffmpeg encodes."""

import subprocess

import cv2
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

import core
from core.reconstruction import video_frames
from core.reconstruction.video_frames import extract_video_frames, select_video_frames


def run_ffmpeg(*arguments, content=None):
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *map(str, arguments)]
    subprocess.run(command, input=content, check=True)


def write_video(path, frames, *options):
    height, width = frames[0].shape
    source = ("-f", "rawvideo", "-pix_fmt", "gray", "-s", f"{width}x{height}", "-i", "-")
    run_ffmpeg(*source, "-crf", 4, "-pix_fmt", "yuv420p", *options, path, content=np.stack(frames).tobytes())
    return path


def make_panning_frames(count):
    noise = np.random.default_rng(0).integers(0, 256, (24, 32 + count), np.uint8)
    texture = cv2.resize(noise, None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC)
    return [texture[:, 2 * index : 2 * index + 128] for index in range(count)]


def read_gray(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("L"), float)


def test_sharp_frames_are_extracted(tmp_path):
    sharp_indices, frames = [2, 9, 14, 21], make_panning_frames(24)
    frames = [frame if i in sharp_indices else cv2.GaussianBlur(frame, None, 2) for i, frame in enumerate(frames)]
    images = extract_video_frames(write_video(tmp_path / "100% pan.mp4", frames), tmp_path, 10**6, 4)
    assert [image.name for image in images] == [f"frame_{index:06d}" for index in sharp_indices]
    for image, index in zip(images, sharp_indices, strict=True):
        assert np.abs(read_gray(image.path) - frames[index]).mean() < 3


def test_display_rotation_is_applied(tmp_path):
    frames = make_panning_frames(3)
    stored = write_video(tmp_path / "stored.mp4", frames)
    run_ffmpeg("-display_rotation", 90, "-i", stored, "-c", "copy", tmp_path / "rotated.mov")
    images = extract_video_frames(tmp_path / "rotated.mov", tmp_path, 10**6)
    assert [image.size for image in images] == [(128, 96)] * 3
    assert np.abs(read_gray(images[1].path) - np.rot90(frames[1])).mean() < 3


def test_anamorphic_frames_get_square_pixels_within_the_area_limit(tmp_path):
    path = write_video(tmp_path / "wide.mp4", make_panning_frames(3), "-vf", "setsar=2")
    assert extract_video_frames(path, tmp_path, 48 * 128)[0].size == (48, 128)


def test_selection_is_even_in_motion_and_skips_a_pause():
    motion = np.concatenate([np.ones(100), np.zeros(500), np.full(50, 2.0)])
    indices = select_video_frames(np.random.default_rng(0).uniform(1, 1.5, len(motion)), motion, 10)
    steps = np.diff(motion.cumsum()[indices])
    assert len(indices) == 10
    assert 8 <= steps.min() <= steps.max() <= 32


def test_static_video_gives_one_frame():
    assert select_video_frames(np.arange(100.0), np.zeros(100), 10) == [99]


def test_damaged_and_long_videos_are_refused(tmp_path, monkeypatch):
    (tmp_path / "damaged.mp4").write_bytes(b"not a video")
    with pytest.raises(core.UserError, match=r"Cannot extract frames from the video .*damaged\.mp4"):
        extract_video_frames(tmp_path / "damaged.mp4", tmp_path, 10**6)
    monkeypatch.setattr(video_frames, "MAX_VIDEO_FRAMES", 3)
    with pytest.raises(core.UserError, match="limit of 3 frames"):
        extract_video_frames(write_video(tmp_path / "long.mp4", make_panning_frames(4)), tmp_path, 10**6)
