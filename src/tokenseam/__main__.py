"""`python -m tokenseam`."""

from tokenseam.cli import main

main()
