"""`python -m exprc`."""

from exprc.cli import main

if __name__ == "__main__":
    main()
