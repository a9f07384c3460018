"""Where the process starts, for `tokenseam` and for `python -m tokenseam`."""

import sys


def main() -> None:
    # Typer ends quietly on Ctrl-C only once it has been imported and has built the commands.
    try:
        from tokenseam import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
