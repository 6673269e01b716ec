"""For `accelerate launch -m farl_study poison ...`."""

from farl_study.cli import main

if __name__ == "__main__":
    main()
