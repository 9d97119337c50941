"""The `torchkiln` command, and `python -m torchkiln`."""

import importlib.util
import sys


def main() -> None:
    if importlib.util.find_spec("click") is None:  # an installation for deployment may lack it
        sys.exit("Error: the torchkiln command needs click: pip install click")
    from torchkiln.cli.commands import commands

    commands(prog_name="torchkiln")


if __name__ == "__main__":
    main()
