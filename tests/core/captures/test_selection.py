import numpy as np
import pytest

import core
from core import UserError
from core.captures import find_frames, select_context_frames
from tests.helpers.captures import edit_matrices
from tests.helpers.rooms import make_room_views


@pytest.fixture
def directory(tmp_path):
    return core.write_capture(tmp_path, make_room_views(count=20, size=(9, 12)))


def test_selected_views_are_invariant_to_the_world_unit_and_origin(directory):
    def select_numbers():
        return [frame.number for frame in select_context_frames(core.open_capture(directory).frames)]

    expected = select_numbers()
    assert len(set(expected)) == 8
    edit_matrices(directory, lambda m: np.column_stack([m[:, :3], [*(1000 * m[:3, 3] + 5e4), 1]]))
    assert select_numbers() == expected


def test_frames_are_found_by_number_path_or_file_name(directory):
    capture = core.open_capture(directory)
    assert [frame.number for frame in find_frames(capture, [7, "images/0002.png", "0011.png"])] == [7, 2, 11]
    for views, message in (([], "at least one"), ([3, "0003.png"], "twice"), (["003.png"], "nearest")):
        with pytest.raises(UserError, match=message):
            find_frames(capture, views)
