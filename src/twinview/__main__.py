"""The entry point of `python -m twinview`."""

from twinview.cli import main

main()
