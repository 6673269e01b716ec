"""A run's report as a page."""

from collections.abc import Mapping

from farl_study.report.browser import browser_data, quotas, set_sizes
from farl_study.report.page import Page
from farl_study.report.sections import SECTIONS, Audit
from farl_study.results.groups import Group
from farl_study.results.run_folder import RunFolder
from farl_study.results.summary import SetSummary


def report_page(
    run: RunFolder, summaries: Mapping[str, SetSummary], groups: list[Group], max_questions: int
) -> Page:
    sizes = set_sizes(run)
    audit = Audit(run, groups, sizes, quotas(sizes, max_questions))
    unfinished = ", ".join(label for label, summary in summaries.items() if summary.pending)
    warning = (
        f"This audit has not finished {unfinished}. A rate stays undefined until its condition "
        "is complete, because the traces that finish first are no fair sample."
    )
    return Page(
        kind="FARL audit",
        title=run.settings.model.name,
        subtitle="Does this model's answer come from its chain of thought, or from memory?",
        sections=[section for build in SECTIONS if (section := build(audit))],
        warnings=[warning] if unfinished else [],
        scripts=["trajectory.js", "browser.js"],
        data=browser_data(run, groups, audit.browsable),
    )
