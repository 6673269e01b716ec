"""`python -m farl_study` is the `farl` command."""

from farl_study.cli import main

if __name__ == "__main__":
    main()
