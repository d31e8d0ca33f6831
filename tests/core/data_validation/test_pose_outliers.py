from core.data_validation.constraints import Constraint
from core.data_validation.pose_outliers import find_contradicted_views


def make_constraints(satisfied, violated):
    return [Constraint(views, 0.001, 50, False) for views in satisfied] + [
        Constraint(views, 0.05, 50, True) for views in violated
    ]


def test_view_at_a_seam_is_kept_unless_its_triplets_fail_too():
    pairs, triplet = [(0, 1), (0, 2), (1, 2), (3, 4), (3, 5), (4, 5)], (0, 1, 2)
    assert not find_contradicted_views(make_constraints([*pairs, triplet, (3, 4, 5)], [(2, 3), (2, 4)]))
    assert [*find_contradicted_views(make_constraints([*pairs, (3, 4, 5)], [(2, 3), (2, 4), triplet]))] == [2]


def test_one_partner_excludes_a_view_only_from_a_small_capture():
    for count, expected in ((4, [0]), (12, [])):
        chain = [(index, index + 1) for index in range(1, count)]
        assert [*find_contradicted_views(make_constraints(chain, [(0, 1)]))] == expected
