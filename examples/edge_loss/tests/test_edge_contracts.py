from contracts import parametrize_with_checks


@parametrize_with_checks("edge")
def test_contracts(check):
    check()
