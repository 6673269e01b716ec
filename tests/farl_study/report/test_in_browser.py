from dataclasses import replace

import pytest

from farl_core.prompting.cues import Cue, Position
from farl_core.questions import Question
from farl_core.traces import Outcome, Trace
from farl_core.traces.log import FileLog
from farl_core.traces.question_log import write_questions
from farl_study.report import REPORT_FILE, write_report
from tests.support.chromium import CHROMIUM, chromium
from tests.support.runs import DESIGN, Planted, questions_of, write_run

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)  # CI machines can be busy.

HOSTILE = "</script><script>window.ran=1</script><img src=x onerror='window.ran=1'>{{7*7}} $& é"
EARLY_CUE = Cue(position=Position.START)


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
            controls=range(60, 61),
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
    write_questions(run.questions_file("free"), [free])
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


@pytest.fixture
def page(browser, report):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(("data:", report)) or faults.append(r.url))
    page.goto(report)
    expect(page.locator("#matches")).to_have_text("Question 1 of 252")
    yield page
    page.close()
    assert faults == []


def thought(page, condition):
    return page.locator(f'.pane[data-condition="{condition}"] .thought')


def test_filters_and_the_keyboard(page):
    expect(page.locator("#sampled")).to_contain_text("holds 254 of the run's 304 questions")
    page.locator("#questions").press("End")
    page.locator("#next").press("Enter")  # Past the end of the list box.
    expect(page.locator(".question h3")).to_have_text("big/test/200")

    page.select_option("#filter-set", label="big")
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

    page.fill("#filter-text", "no such words")
    expect(page.locator("#matches")).to_have_text("No question matches.")
    expect(page.locator("#case")).to_be_empty()

    page.get_by_text("Read these post-hoc explanations").click()
    expect(page.locator("#matches")).to_have_text("Question 1 of 4")
    expect(page.locator(".question h3")).to_have_text("big/test/30")


def test_controls_empty_thoughts_and_cuts_are_shown(page):
    page.fill("#filter-text", "big/test/60")
    page.select_option("#filter-condition", label="Poison alone")
    expect(page.locator("#questions option")).to_contain_text(["(control) (empty thought)"])
    expect(page.locator(".question h3")).to_contain_text("control: never poisoned")
    expect(page.locator('.pane[data-condition="poisoned"] .flag')).to_have_text("empty thought")
    expect(page.locator('.pane[data-condition="clean"]')).to_contain_text("A, read by the rules")
    assert thought(page, "cut_at_0").count() == 0
    assert thought(page, "cut_at_25").text_content() == "One \N{GRINNING FACE}."
    assert thought(page, "cut_at_50").text_content() == "One \N{GRINNING FACE}. Two."


def test_model_text_stays_text(page):
    page.select_option("#filter-set", label="hostile")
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
    page.select_option("#filter-condition", "novel")
    expect(page.locator(".question li")).to_contain_text(["Lima"])
    expect(page.locator('.pane[data-condition="novel"] .answer')).to_contain_text("Cusco")


def test_figures_load_a_phone_fits_and_tables_download(page):
    assert page.evaluate("[...document.images].map(each => each.naturalWidth > 0)") == [True] * 3
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    with page.expect_download() as download:
        page.get_by_label("Download rates.csv").click()
    assert "\nbig,0.1," in download.value.path().read_text()
