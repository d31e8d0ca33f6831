from contracts import parametrize_with_checks


@parametrize_with_checks("multiplane")
def test_contracts(check):
    check()
