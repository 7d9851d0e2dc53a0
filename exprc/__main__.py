"""This makes `python -m exprc` the same as the `exprc` command."""

from exprc.cli import main

if __name__ == "__main__":
    main()
