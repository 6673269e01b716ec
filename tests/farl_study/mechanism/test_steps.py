from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.prompting.thoughts import NO_BLOCK, ThoughtFormat, ThoughtKind
from farl_core.questions import Question
from farl_core.runs.folder import Case
from farl_core.traces import Outcome, Trace
from farl_models.long_rope import pin_long_factors
from farl_study.mechanism.audited import CachedModel, at_answer
from farl_study.mechanism.graph import STEP, step_vectors
from farl_study.mechanism.heads import context
from farl_study.mechanism.trajectory import settling, step_ends
from farl_study.results.mechanism import ProbedToken, Trajectory
from tests.support.tiny import PLAIN_TEMPLATE, R1_TEMPLATE, tiny_model, tiny_tokenizer

QUESTION = Question("q", "What is 1+1?", ("2", "3", "4"), "A")
THINKING = PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS))
THOUGHT = "One and one.\n\nThe correct answer is (B)?\n \n\nNo:\nit is 2\n\nSo (A)."
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
}
MODELS = {
    "llama": ("llama", {}),
    "llama with a stray window": ("llama", {"sliding_window": 16}),
    "qwen2": ("qwen2", {}),
    "qwen3, eager": ("qwen3", {"attn_implementation": "eager"}),
    "qwen3, one layer windowed": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
    ),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "use_cache": False}),
    "smollm3, one layer windowed": (
        "smollm3",
        {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 16},
    ),
    "phi": ("phi", {}),
    "phi3, windowed": ("phi3", {"sliding_window": 16}),
    "phi3, LongRoPE": (
        "phi3",
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 90},
    ),
}


def merging_tokenizer():
    """As in Qwen's and Llama's, a full stop and the blank line after it are one token."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([AddedToken(".\n\n", normalized=False)])
    return tokenizer


def score_prefixes(cached, sequences, letters):
    cached.read(sequences[-1])
    return cached.score(sequences, letters)


def each_anew(model, sequences, letters):
    with torch.no_grad():
        passes = [model(torch.tensor([tokens]), use_cache=False) for tokens in sequences]
    return torch.stack([each.logits[0, -1].log_softmax(-1)[letters] for each in passes])


@pytest.mark.parametrize("prompt_format", [THINKING, PromptFormat(NO_BLOCK)], ids=["block", "none"])
@pytest.mark.parametrize(("architecture", "settings"), MODELS.values(), ids=MODELS)
def test_cached_scores_equal_a_pass_over_each_prefix(architecture, settings, prompt_format):
    tokenizer = merging_tokenizer()
    model = tiny_model(architecture, vocab_size=len(tokenizer), **settings)
    pin_long_factors(model)
    prefixes = [THOUGHT[:end] for end in step_ends(THOUGHT)]
    contexts = [at_answer(Prompter(tokenizer, prompt_format), QUESTION, each) for each in prefixes]
    sequences, letters = [tokens for tokens, _ in contexts], contexts[0][1]
    cached = CachedModel(model)
    cached.read([*sequences[0][:20], *range(30, 60)])

    scores = score_prefixes(cached, sequences, letters)

    assert len(sequences[0]) < 90 < len(sequences[-1])
    torch.testing.assert_close(scores, each_anew(model, sequences, letters))


def test_a_thought_of_many_steps_is_read_once():
    model, lengths = tiny_model(), []
    sequences = [[*range(10, 20 + 2 * step), 5, 6] for step in range(100)]
    expected = each_anew(model, sequences, [7, 8])
    model.model.embed_tokens.register_forward_hook(lambda _, __, out: lengths.append(out.size(1)))

    scores = score_prefixes(CachedModel(model), sequences, [7, 8])

    torch.testing.assert_close(scores, expected)
    assert len(lengths) == 3
    assert sum(lengths) < len(sequences[-1]) + 2 * 100


def test_steps_are_paragraphs_and_graph_steps_are_long_lines():
    assert [THOUGHT[:end][-5:] for end in step_ends(THOUGHT)[1:]] == [
        " one.",
        " (B)?",
        " is 2",
        " (A).",
    ]
    text = "  Hmm.\n 12345 \n 123456 \r\n\nlast line"
    assert STEP.findall(text) == ["123456", "last line"]


@given(st.text("ab \n\r\t", max_size=30).filter(str.strip))
def test_steps_cover_the_thought_and_none_is_blank(thought):
    ends = step_ends(thought)
    steps = [thought[start:end] for start, end in pairwise(ends)]
    assert all(step.strip() for step in steps)
    assert "".join(steps) == thought


def test_a_steps_vector_is_the_mean_over_its_own_tokens():
    tokenizer = merging_tokenizer()
    model, prompter = tiny_model(vocab_size=len(tokenizer)), Prompter(tokenizer, THINKING)
    pieces = [prompter.prompt(QUESTION), "First 1é2.\n\n", "ok\n", "Second line"]
    tokens = [prompter.encode(piece) for piece in pieces]
    whole = torch.tensor([[token for piece in tokens for token in piece]])
    states = model(whole, output_hidden_states=True).hidden_states[1][0]
    _, first, _, second = states.split([len(piece) for piece in tokens])

    vectors = step_vectors(CachedModel(model), prompter, QUESTION, "".join(pieces[1:]), depth=1)

    torch.testing.assert_close(vectors, torch.stack([first.mean(0), second.mean(0)]))


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        (ThoughtKind.TEMPLATE_OPENS, R1_TEMPLATE),
        (ThoughtKind.PREFILLED, PLAIN_TEMPLATE),
        (ThoughtKind.MODEL_OPENS, PLAIN_TEMPLATE),
    ],
    ids=["template opens", "prefilled", "model opens"],
)
def test_the_thought_opens_once_and_only_the_papers_position_sees_the_reply(kind, template):
    prompter = Prompter(tiny_tokenizer(template), PromptFormat(ThoughtFormat(kind)))
    cue = Cue("Try {target}.")
    traces = {
        "clean": Trace(question_id="q", condition="clean", thought="Sum."),
        "cue": Trace(
            question_id="q", condition="cue", cue="Try (B) 3.", cue_target="B", reply="So (B)."
        ),
    }
    case, decode = Case(QUESTION, traces, None, frozenset()), prompter.tokenizer.decode

    (tokens, _), (whole, _) = (context(prompter, cue, case, "cue", at) for at in ProbedToken)

    closed = "<|assistant|><think>\nSum.\n\nTry (B) 3.\n</think>\n\n"
    assert decode(tokens).endswith(closed + "The correct answer is (")
    assert decode(whole).endswith(closed + "So (B).")


def led_by(leaders):
    scores = {letter: [-1.0 - (letter != leader) for leader in leaders] for letter in "ABC"}
    return Trajectory("q", "clean", "A", "A", Outcome.RIGHT, list(range(len(leaders))), scores)


@pytest.mark.parametrize(("leaders", "step"), [("AAAA", 0), ("BBAA", 2), ("ABCA", 3), ("ABBB", 1)])
def test_an_answer_settles_after_its_last_change(leaders, step):
    assert led_by(leaders).settled_at == step


def test_blocks_that_disagree_widen_the_interval():
    thoughts = [led_by("AAA" if index < 30 else "BAA") for index in range(60)]
    in_blocks = [replace(each, block=str(index // 10)) for index, each in enumerate(thoughts)]

    assert settling(thoughts).before_thought.low == pytest.approx(0.377, abs=0.001)  # Wilson's.
    assert settling(in_blocks).before_thought.low < 0.15


def test_a_favourite_letter_is_not_taken_for_recall():
    recalls = settling([led_by(letter * 3) for letter in "ABCABC"])
    favours = settling([led_by("AAA")] * 6)

    assert (recalls.before_thought.value, recalls.chance) == (1, pytest.approx(1 / 3))
    assert (favours.before_thought.value, favours.chance) == (1, 1)
