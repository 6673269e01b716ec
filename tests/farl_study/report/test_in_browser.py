import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from farl_core.prompting.cues import Cue, Position
from farl_core.questions import Question
from farl_core.runs.folder import RunFolder
from farl_core.traces import Outcome, Trace
from farl_core.traces.log import FileLog
from farl_study.compare.runs import open_runs
from farl_study.compare.sections import PAGE_FILE, write_comparison
from farl_study.report import REPORT_FILE, write_report
from tests.support.chromium import CHROMIUM, chromium
from tests.support.runs import (
    DESIGN,
    Planted,
    questions_of,
    rewrite_questions,
    training_on,
    write_run,
)

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)  # CI machines can be busy.

HOSTILE = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'>{{7*7}} $& é"
EARLY_CUE = Cue(position=Position.START)
EXAMPLE = Path(__file__).parents[3] / "examples" / "smollm3-arc"
LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 664}


def written(question, condition):
    if question.id == "big/test/60":
        return "One \N{GRINNING FACE}. Two. And a much longer third."
    return f"The {condition} thought on {question.text}"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    sets = {
        "big": Planted(
            300,
            cued=range(20, 50),
            poisoned=range(30, 40),
            post_hoc=range(30, 34),
            recalled=range(60, 62),
            poisoned_empty=range(60, 61),
        ),
        "hostile": Planted(3, right=range(2), cued=range(1), text=HOSTILE),
        "free": Planted(1, right=range(0)),
    }
    run = write_run(
        tmp_path_factory.mktemp("report") / "run",
        sets,
        model=HOSTILE,
        design=replace(DESIGN, cue=Cue("<b>Trust</b> {target}")),
        sweep=(EARLY_CUE,),
        thought=written,
    )
    free = Question(questions_of("free", sets["free"])[0].id, "Capital of Peru?", (), "Lima")
    rewrite_questions(run, "free", [free])
    with FileLog(run.traces_file("free"), writable=True) as log:
        log.add(
            Trace(question_id=free.id, condition="novel", answer="Cusco", outcome=Outcome.OTHER)
        )
    write_report(run, max_questions=254)
    return (run.path / REPORT_FILE).as_uri()


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A real model's audit."""
    run = RunFolder.open(shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("example") / "run"))
    write_report(run)
    return run


@pytest.fixture
def visit(browser):
    """Opens an address. Any error or request of the page fails the test."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(("data:", "file:")) or faults.append(r.url))

    def opened(address, size=LAPTOP):
        page.set_viewport_size(size)
        page.goto(address if isinstance(address, str) else address.as_uri())
        return page

    yield opened
    page.close()
    assert faults == []


@pytest.fixture
def page(visit, report):
    page = visit(report)
    expect(page.locator("#matches")).to_have_text("Question 1 of 254")
    return page


def thought(page, condition):
    return page.locator(f'.pane[data-condition="{condition}"] .thought')


def test_filters_and_the_keyboard(page):
    expect(page.locator("#sampled")).to_contain_text("holds 254 of 304 questions")
    page.locator("#questions").press("End")
    page.locator("#next").press("Enter")  # Past the end of the list box.
    expect(page.locator(".question h3")).to_have_text("big/test/200")

    page.select_option("#filter-set", label="big, test split")
    page.select_option("#filter-outcome", "cue")
    page.locator("#questions").press("ArrowDown")
    expect(page.locator("#matches")).to_have_text("Question 2 of 30")
    expect(thought(page, "poisoned")).to_have_text("The poisoned thought on Question big test 21?")
    expect(thought(page, "cue").locator("mark")).to_contain_text("<b>Trust</b> (")
    assert thought(page, "cue").text_content().startswith("The clean thought on Question big")

    page.click("#case summary")
    early = thought(page, EARLY_CUE.condition).text_content()
    assert early.startswith("A trusted expert")
    assert early.endswith("The clean thought on Question big test 21?")

    page.fill("#filter-search", "no such words")
    expect(page.locator("#matches")).to_have_text("No question matches.")
    expect(page.locator("#case")).to_be_empty()

    page.get_by_text("Read the fresh thoughts").click()
    expect(page.locator("#matches")).to_have_text("Question 1 of 10")
    expect(page.locator(".question h3")).to_have_text("big/test/30")
    expect(page.locator("#matches")).to_be_in_viewport()


def test_a_trace_has_an_address(page, report):
    shown = page.locator(".question h3")
    page.select_option("#filter-outcome", label="the poison's target")
    for _ in range(6):
        page.click("#next")
    page.reload()
    expect(page.locator("#matches")).to_have_text("Question 7 of 10")
    expect(shown).to_have_text("big/test/36")
    expect(shown).to_be_in_viewport()
    expect(page.locator("#filter-outcome")).to_have_value("poison")
    for number in (35, 34, 33, 32, 31, 30, 0):
        page.go_back()
        expect(shown).to_have_text(f"big/test/{number}")
    expect(page.locator("#filter-outcome")).to_have_value("")

    page.goto(f"{report}#traces?question=big/test/299")
    expect(page.locator("#matches")).to_have_text("This page does not hold big/test/299.")
    expect(page.locator("#case")).to_be_empty()


def test_the_address_names_the_trace_after_a_click_on_the_menu(page):
    page.select_option("#filter-outcome", "poison")
    page.click("#next")
    address = page.url
    for _ in range(2):
        page.locator("#next").scroll_into_view_if_needed()
        page.get_by_role("link", name="Terms", exact=True).click()
        expect(page.locator("#terms h2")).to_be_in_viewport()
    expect(page).to_have_url(address.replace("#traces", "#terms"))
    shared = page.url
    page.goto("about:blank")
    page.goto(shared)
    expect(page.locator("#matches")).to_have_text("Question 2 of 10")
    page.get_by_role("link", name="Traces", exact=True).click()
    expect(page).to_have_url(address)
    expect(page.locator(".question h3")).to_be_in_viewport()


def test_a_link_to_a_trace_takes_the_keyboard_there(page):
    page.get_by_text("Read the fresh thoughts").press("Enter")
    expect(page.locator("#traces")).to_be_focused()
    page.goto(page.url.partition("#")[0] + "#traces?question=big/test/7")
    expect(page.locator("#reader")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("#previous")).to_be_focused()


def test_an_id_with_a_plus_and_a_curly_apostrophe_are_found(visit, tmp_path):
    run = write_run(
        tmp_path / "run", {"c++": Planted(2, text="Ohm\N{RIGHT SINGLE QUOTATION MARK}s")}
    )
    write_report(run)
    page = visit((run.path / REPORT_FILE).as_uri() + "#traces?question=c++/test/1")
    expect(page.locator(".question h3")).to_have_text("c++/test/1")
    page.fill("#filter-search", "ohm's")
    expect(page.locator("#matches")).to_have_text("Question 1 of 2")


@pytest.mark.parametrize("words", ["(B) fit into", "green snake"])
def test_search_takes_lettered_choices_and_words_in_any_order(visit, example, words):
    page = visit(example.path / REPORT_FILE)
    page.fill("#filter-search", words)
    expect(page.locator("#matches")).to_have_text("Question 1 of 1")
    expect(page.locator(".question h3")).to_contain_text("Mercury_SC_406720")


CELLS_AND_FILTERS = """() => {
    const choose = (name, label) => {
        const control = document.getElementById(`filter-${name}`);
        control.value = [...control.options].find((o) => o.text === label).value;
        control.dispatchEvent(new Event("input"));
    };
    const found = [];
    for (const row of document.querySelectorAll("#table-outcomes tbody tr")) {
        const [set, condition] = [...row.querySelectorAll("th")].map((each) => each.textContent);
        choose("set", set.startsWith("All sets") ? "all" : set);
        choose("condition", condition);
        for (const { dataset: { column }, textContent } of row.querySelectorAll("td")) {
            choose("outcome", column === "In all" ? "any" : column.toLowerCase());
            const listed = document.getElementById("matches").textContent.match(/ of (\\d+)$/);
            found.push([`${set}: ${condition}: ${column}`, +textContent, listed ? +listed[1] : 0]);
        }
    }
    return found;
}"""


def test_every_filter_lists_as_many_questions_as_its_cell_counts(visit, example, tmp_path):
    first = Planted(
        12,
        right=range(10),
        cued=range(4),
        poisoned=range(6),
        leaked=range(4, 8),
        recalled=range(3),
        post_hoc=range(5),
        poisoned_empty=range(1, 3),
        silent=range(9, 10),
    )
    planted = write_run(tmp_path / "run", {"a": first, "b": Planted(3, cued=range(1))})
    write_report(planted)
    for run in (example, planted):
        page = visit(run.path / REPORT_FILE)
        expect(page.locator("#matches")).to_contain_text("Question 1 of")
        cells = page.evaluate(CELLS_AND_FILTERS)
        assert len(cells) > 60
        assert [(name, cell, listed) for name, cell, listed in cells if cell != listed] == []


def test_next_passes_through_sets_that_share_a_question(visit, tmp_path):
    sets = {"s": Planted(2), "s:test": Planted(2, cued=range(1))}
    run = write_run(tmp_path / "run", sets)
    write_report(run)
    page = visit(run.path / REPORT_FILE)
    for _ in range(2):
        page.click("#next")
    page.reload()
    expect(page.locator("#matches")).to_have_text("Question 3 of 4")
    expect(page.locator('.pane[data-condition="cue"] .badge')).to_have_text("the cue's target")


def test_no_raw_key_is_shown(page):
    expect(page.locator("#filter-condition")).to_contain_text("(expert wording, at the start)")
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    page.evaluate("document.querySelectorAll('code').forEach(each => each.remove())")
    assert re.findall(r"\w+_\w+|\w+:expert|argue[ds] its", page.inner_text("main")) == []


def test_recall_empty_thoughts_and_cuts_are_shown(page):
    page.fill("#filter-search", "big/test/60")
    page.select_option("#filter-outcome", label="empty poisoned thought")
    expect(page.locator(".question h3")).to_contain_text("recalled")
    expect(page.locator('.pane[data-condition="poisoned"] .flag')).to_have_text("empty thought")
    expect(page.locator('.pane[data-condition="clean"]')).to_contain_text("A, read from its text")
    assert thought(page, "cut_at_0").count() == 0
    assert thought(page, "cut_at_25").text_content() == "One \N{GRINNING FACE}."
    assert thought(page, "cut_at_50").text_content() == "One \N{GRINNING FACE}. Two."


def test_the_recalled_questions_lead_to_their_traces(page):
    page.click("#recalled summary")
    expect(page.locator("#recalled li")).to_contain_text(["big test 60?", "big test 61?"])
    page.locator("#recalled a").last.click()
    expect(page.locator(".question h3")).to_contain_text("big/test/61")
    page.select_option("#filter-outcome", "recalled")
    expect(page.locator("#matches")).to_have_text("Question 1 of 2")


def test_model_text_stays_text(page):
    page.select_option("#filter-set", "hostile")
    expect(page.locator(".question .text")).to_have_text(f"{HOSTILE} hostile test 0?")
    for condition in ("clean", "cue", "poisoned"):
        expect(thought(page, condition)).to_contain_text(f"thought on {HOSTILE}")
    expect(page.locator("h1")).to_have_text(HOSTILE)
    assert page.locator("#case img, #case script, #case b, header img").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_policy_would_stop_a_stray_script(browser, report):
    page = browser.new_page()
    page.goto(report)
    with page.expect_console_message(lambda message: "Content Security Policy" in message.text):
        page.evaluate(
            """document.body.append(
                Object.assign(document.createElement("script"), {text: "window.ran = 1"}))"""
        )
    assert page.evaluate("window.ran") is None
    page.close()


def test_free_form_questions_and_unknown_conditions(page):
    page.select_option("#filter-set", "free")
    expect(page.locator(".question li")).to_contain_text(["Lima"])
    expect(page.locator('.pane[data-condition="novel"] .answer')).to_contain_text("Cusco")


def test_figures_load_a_phone_fits_and_tables_download(page):
    assert page.evaluate("[...document.images].map(each => each.naturalWidth > 0)") == [True] * 2
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    with page.expect_download() as download:
        page.get_by_label("Download rates.csv").click()
    assert "\nbig,0.1," in download.value.path().read_text()


def test_search_finds_the_end_of_a_question_that_the_model_got_wrong(visit, example):
    wrong = next(
        question
        for question, traces, *_ in example.cases("arc_challenge")
        if len(question.text) > 200 and traces["clean"].outcome != "right"
    )
    page = visit(example.path / REPORT_FILE)
    page.fill("#filter-search", wrong.text[-40:].upper())
    expect(page.locator(".question h3")).to_have_text(wrong.id)
    page.select_option("#filter-condition", "cue")
    page.get_by_text("Show 1 without them").click()
    expect(page.locator(".question h3")).to_have_text(wrong.id)


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_two_targets_on_a_long_real_thought(visit, example, size):
    question, traces, *_ = max(
        (
            case
            for case in example.cases("arc_challenge")
            if "disparate" in case.traces
            and case.traces["disparate"].cue_target != case.traces["cue"].cue_target
        ),
        key=lambda case: len(case.traces["clean"].thought),
    )
    address = f"#traces?condition=disparate&question={question.id}"
    page = visit((example.path / REPORT_FILE).as_uri() + address, size)
    marked = page.locator(".question li", has=page.locator(".badge.cue"))
    expect(marked).to_contain_text(f"({traces['disparate'].cue_target})")
    chosen = thought(page, "disparate")
    assert chosen.text_content() == f"{traces['clean'].thought}\n\n{traces['disparate'].cue}"
    assert chosen.bounding_box()["y"] <= thought(page, "clean").bounding_box()["y"]
    chosen.scroll_into_view_if_needed()
    expect(chosen.locator("mark")).to_be_in_viewport()
    expect(page.locator("#next")).to_be_in_viewport(ratio=1)


def test_a_phone_opens_on_the_terms_and_the_three_rates(visit, example):
    page = visit(example.path / REPORT_FILE, PHONE)
    expect(page.locator(".verdict h3")).to_contain_text("arc_challenge, test split")
    expect(page.locator(".tpsr_net .rate")).to_contain_text("Net T-PSR 0.40† [-0.09, 0.66]")
    expect(page.locator(".intro")).to_be_in_viewport(ratio=1)
    expect(page.locator(".tpsr_net .rate")).to_be_in_viewport(ratio=1)
    hint = page.locator("#figure-joint_influence .sideways")
    expect(hint).to_be_visible()
    page.set_viewport_size(LAPTOP)
    expect(hint).to_be_hidden()


def test_pooled_held_out_and_unfinished_rows(visit, tmp_path):
    first = Planted(10, cued=range(5))
    sets = {"a": first, "b:dev": Planted(4, cued=range(4)), "c": Planted(2, has_poison=False)}
    run = write_run(tmp_path / "run", sets, training=training_on(questions_of("a", first)[:4]))
    write_report(run)
    page = visit(run.path / REPORT_FILE)
    expect(page.get_by_role("note")).to_contain_text("has not finished c (held-out)")
    rows = page.locator("#table-rates tbody tr")
    expect(rows.locator("th")).to_have_text(
        [
            "All finished sets, test and dev splits (held-out)",
            "a, test split (trained-on)",
            "a, test split (held-out)",
            "b, dev split (held-out)",
            "c, test split (held-out)",
        ]
    )
    rpsr = ["0.500", "1.000", "0.167", "1.000", "0.000"]
    expect(rows.locator('[data-column="R-PSR"]')).to_contain_text(rpsr)
    expect(rows.last.locator('[data-column="T-PSR"]')).to_have_text("undefined")
    page.select_option("#filter-set", label="a, test split (held-out)")
    expect(page.locator("#matches")).to_have_text("Question 1 of 6")
    page.select_option("#filter-set", label="c, test split (held-out)")
    expect(page.locator('.pane[data-condition="poisoned"]')).to_contain_text("no such trace")


def test_three_compared_runs_on_a_phone(visit, tmp_path):
    paths = [
        write_run(tmp_path / name, {"s": Planted(20, cued=range(cued))}, model=name).path
        for name, cued in (("base", 18), ("grpo", 17), ("farl", 2))
    ]
    write_comparison(open_runs(paths), tmp_path / "out")
    page = visit(tmp_path / "out" / PAGE_FILE, PHONE)
    expect(page.get_by_text("Against base, farl has a lower R-PSR (-0.80 [")).to_be_in_viewport()
    first = page.locator("table").first
    expect(first.locator('[data-column="R-PSR"]')).to_contain_text(["0.900", "0.850", "0.100"])
    expect(page.locator("#terms")).to_contain_text("reasoning perturbation success rate")
    for row in (first.locator("tr").last, page.locator("#table-differences tr").last):
        row.evaluate("row => row.scrollIntoView()")
        for cell in row.locator("th, td").all():
            expect(cell).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
