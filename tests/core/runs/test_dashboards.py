"""TensorBoard's own reader accepts the event files."""

from io import BytesIO

from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from core.runs.dashboards import TensorBoardWriter


def test_a_resumed_writer_replaces_the_later_steps_and_images_round_trip(tmp_path):
    first = TensorBoardWriter(tmp_path, purge_step=1)
    for step in (1, 2, 3):
        first.write(step, {"loss": step}, {})
    TensorBoardWriter(tmp_path, purge_step=2).write(2, {"loss": 0.5}, {"view": Image.new("RGB", (3, 2), "red")})
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(1, 1), (2, 0.5)]
    image = Image.open(BytesIO(events.Images("view")[0].encoded_image_string))
    assert (image.size, image.getpixel((0, 0))) == ((3, 2), (255, 0, 0))
