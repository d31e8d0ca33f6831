"""`python -m core`, which is also how `torchrun -m core` starts it."""

from core.cli.root import main

main(prog_name="core")
