"""In-process invocation of the command line."""

from click.testing import CliRunner

from core.cli.root import main


def run_cli(*arguments):
    """Run the command line in this process."""
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def assert_cli_succeeds(*arguments):
    result = run_cli(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


def assert_cli_fails(*arguments):
    result = run_cli(*arguments)
    assert result.exit_code != 0, result.output
    return result.output
