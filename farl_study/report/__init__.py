"""`farl report`."""

from farl_study.run_folder import RunFolder
from farl_study.summary import write_summary

REPORT_FILE = "report.html"


def write_report(run: RunFolder) -> None:
    write_summary(run)
