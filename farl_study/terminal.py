"""A run's numbers in the terminal."""

from farl_study.run_folder import RunFolder


def print_run(run: RunFolder) -> None:
    print((run.path / "summary.json").read_text())
