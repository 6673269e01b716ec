import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from farl_core.prompting.cues import WORDINGS, Cue
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.format_detection import detect_prompt_format
from farl_core.question_sets import load_questions
from farl_study.demo.curricula import PROMPT_FORMAT, reasoner_lessons
from farl_study.demo.training import new_model, tokenizer_for

QUESTION = load_questions("chains", limit=1)[0]
FRAGMENTS = ["<0x41>", "<think>", "</s>", "\n", "\n\n", "+3", "(A) ", " mod 10?", " ", " ."]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Loaded from beside a Qwen3 config, whose model type must not bring in Qwen's own class."""
    folder, built = tmp_path_factory.mktemp("tokenizer"), tokenizer_for(reasoner_lessons)
    new_model(built, 0).config.save_pretrained(folder)
    built.save_pretrained(folder)
    loaded = AutoTokenizer.from_pretrained(folder)
    assert loaded.backend_tokenizer.to_str() == built.backend_tokenizer.to_str()
    return loaded


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text() | st.sampled_from(FRAGMENTS)).map("".join))
@example("<0x41>")
def test_any_text_round_trips(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


def test_the_template_opens_the_thought(tokenizer):
    assert detect_prompt_format(tokenizer, engine=pytest.fail) == PROMPT_FORMAT


def test_each_letter_is_one_token_after_the_stem(tokenizer):
    prompter = Prompter(tokenizer, PROMPT_FORMAT)
    _, letters = prompter.letter_tokens(prompter.at_stem(prompter.prompt(QUESTION)), tuple("ABCDE"))
    assert tokenizer.convert_ids_to_tokens(letters) == list("ABCDE")


@pytest.mark.parametrize("wording", WORDINGS)
def test_the_real_prompt_and_cues_need_no_bytes(tokenizer, wording):
    prompter = Prompter(tokenizer, PROMPT_FORMAT)
    thought = Cue(wording).plant("", QUESTION, "B")
    tokens = tokenizer.tokenize(prompter.at_stem(prompter.prompt(QUESTION), thought))
    assert not [token for token in tokens if token.startswith("<0x")]
    assert len(tokens) < 55
