"""The entry point of the `cachebill` program."""

from cachebill.cli import main
from cachebill.cli.startup import run_without_finalization


def run_program() -> None:
    run_without_finalization(main)


if __name__ == "__main__":
    run_program()
