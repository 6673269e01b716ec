import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from farl_core.prompting.prompts import Example
from farl_core.protocol.engine import Continue, Score, ask, run_jobs
from farl_models.batches import answer_logps
from farl_models.engines.hf import TransformersEngine, next_tokens
from tests.support.tiny import tiny_model, tiny_tokenizer

PROMPTS = [[5, 9, 40], [7] * 11, [100, 20, 30, 40, 50], [60]]


ARCHITECTURES = {
    "qwen3": {},
    "llama": {},
    "phi3": {"sliding_window": 6},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1},
    "doge": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def spelling_tokenizer():
    """Decodes tokens to their numbers, so that a reply's text shows each one."""
    return SimpleNamespace(
        eos_token_id=1, decode=lambda tokens, **_: "".join(f"{token} " for token in tokens)
    )


def generated(model, request):
    prompt = torch.tensor([request.tokens])
    whole = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=request.max_tokens
    )
    return whole[0, len(request.tokens) :].tolist()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_replies_equal_generate_as_rows_join_leave_and_share_prefixes(
    architecture, monkeypatch
):
    monkeypatch.setattr("farl_models.engines.key_values.SPARE_SLOTS", 3)
    monkeypatch.setattr("farl_models.engines.key_values._WORTH_A_GROUP", 4)
    monkeypatch.setattr("farl_models.engines.key_values._QUERIES_AT_ONCE", 5)
    model = tiny_model(architecture, **ARCHITECTURES[architecture])

    def branching(seed):
        draw = random.Random(seed)
        tokens = [5, 9, 40, *draw.choices(range(2, 300), k=draw.randint(0, 20))]
        for _ in range(3):
            request = Continue(tokens, draw.randint(1, 12))
            reply = yield request
            expected = generated(model, request)
            assert reply.tokens == len(expected)
            assert reply.text.split() == [str(token) for token in expected if token != 1]
            tokens = [*(tokens + expected)[: draw.randint(2, 30)], draw.randrange(2, 300)]

    engine = TransformersEngine(model, spelling_tokenizer(), batch_size=3)
    assert len(list(run_jobs(engine, map(branching, range(7))))) == 7


def test_llama_4_scales_queries_by_their_own_positions():
    shape = {"no_rope_layers": [1, 0], "num_local_experts": 2, "intermediate_size_mlp": 16}
    model = tiny_model("llama4_text", floor_scale=2, attn_scale=9.0, **shape)
    requests = [Continue(prompt, 6) for prompt in ([5, 9, 40], [7, 8, 60])]
    replies = ask(TransformersEngine(model, spelling_tokenizer(), 2), requests)
    for request, reply in zip(requests, replies, strict=True):
        assert reply.text.split() == list(map(str, generated(model, request)))


def test_a_request_that_extends_an_earlier_one_reads_only_what_is_new():
    model, read = tiny_model(), []
    engine = TransformersEngine(model, spelling_tokenizer(), 4)

    def cue_after_thought():
        prompt = list(range(2, 60))
        thought = [int(token) for token in (yield Continue(prompt, 20)).text.split()]
        model.register_forward_pre_hook(
            lambda _, __, inputs: read.append(inputs["input_ids"].numel()), with_kwargs=True
        )
        yield Score([*prompt, *thought, 7, 8], [3])

    list(run_jobs(engine, [cue_after_thought()]))
    assert read == [3]  # The two new tokens, and the thought's last, which was never an input.


def test_requests_that_wait_together_read_what_they_share_once():
    model, shared = tiny_model(), list(range(2, 60))
    prompts = [[*shared, 70, 71], shared[:30], [*shared, 80, 81, 82], [*shared, 70, 71]]
    engine = TransformersEngine(model, spelling_tokenizer(), 4)
    requests = [Continue(prompt, 3) for prompt in prompts]
    for request, reply in zip(requests, ask(engine, requests), strict=True):
        assert reply.text.split() == list(map(str, generated(model, request)))
    # Each reads at least its own last token.
    assert engine.meter.read == 60 + 1 + 3 + 1
    assert (engine.meter.steps, engine.meter.rows) == (3, 3 * 4)


def test_the_batch_stays_full_while_jobs_remain():
    def job(seed):
        draw = random.Random(seed)
        for _ in range(2):
            yield Continue([draw.randrange(2, 300)], draw.randint(1, 9), allowed=(7,))

    engine, rows = TransformersEngine(tiny_model(), spelling_tokenizer(), 4), []
    engine.meter.on_count = lambda: rows.append(engine.meter.rows - sum(rows))
    list(run_jobs(engine, map(job, range(20))))
    assert set(rows[:-18]) == {4}


def test_a_recurrent_models_batch_is_of_rows_that_write():
    engine = TransformersEngine(
        tiny_model("lfm2", **ARCHITECTURES["lfm2"]), spelling_tokenizer(), 2
    )
    ask(engine, [each for p in PROMPTS for each in (Continue(p, 5, allowed=(7,)), Score(p, [3]))])
    assert (engine.meter.steps, engine.meter.rows) == (2 + 2 * 5, 24)


def in_little_memory(monkeypatch, tokens, batch_size=None):
    """A token's keys and values take 256 bytes, and the rows get a sixth of a CPU's memory."""
    monkeypatch.setattr("farl_models.engines.hf.free_memory", lambda _: 6 * 256 * tokens)
    return TransformersEngine(tiny_model(), spelling_tokenizer(), batch_size)


def test_the_batch_is_sized_by_memory_and_rows_count_at_their_own_lengths(monkeypatch):
    sizes = [in_little_memory(monkeypatch, tokens).batch_size for tokens in (10, 8000, 10**8)]
    assert sizes == [1, 10, 512]
    engine = in_little_memory(monkeypatch, 2000, batch_size=16)
    ask(engine, [Continue([9] * 900, 2), *(Continue([n], 2) for n in range(10, 20))])
    assert engine.meter.rows == 11 * engine.meter.steps


def test_rows_that_outgrow_the_memory_wait_and_end_as_they_would_have(monkeypatch):
    requests = [Continue([n], 60, 1.0, seed=n, allowed=(7, 8, 9)) for n in range(10, 14)]
    expected = ask(TransformersEngine(tiny_model(), spelling_tokenizer(), 4), requests)
    engine = in_little_memory(monkeypatch, 320, batch_size=4)
    assert ask(engine, requests) == expected
    assert engine.meter.steps > 60


def test_the_output_layer_gets_a_contiguous_input():
    """Otherwise torch copies its whole matrix for each row."""
    model, seen = tiny_model(), []
    model.lm_head.register_forward_pre_hook(lambda _, given: seen.append(given[0].is_contiguous()))
    answer_logps(model, [Example(prompt, [8, 9]) for prompt in PROMPTS], torch.device("cpu"))
    ask(TransformersEngine(model, tiny_tokenizer(), 4), [Score(each, [3]) for each in PROMPTS])
    assert set(seen) == {True}


def test_a_seeded_request_repeats_across_batch_sizes_and_spares_the_global_generator():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    requests = [Continue(PROMPTS[0], 12, 1.0, 0.95, seed=seed) for seed in range(4)]
    state = torch.get_rng_state()
    alone, together = (ask(TransformersEngine(model, tokenizer, size), requests) for size in (1, 4))
    assert alone == together
    assert len({reply.text for reply in alone}) == 4
    assert torch.equal(state, torch.get_rng_state())


def test_scores_and_answer_logps_equal_a_plain_forward():
    model = tiny_model()
    scores = ask(
        TransformersEngine(model, tiny_tokenizer(), 4), [Score(p, [3, 8]) for p in PROMPTS]
    )
    examples = [Example(prompt, [8, 9][: 1 + number % 2]) for number, prompt in enumerate(PROMPTS)]
    logps, mask = answer_logps(model, examples, torch.device("cpu"))
    for row, (context, answer) in enumerate(examples):
        plain = (
            model(torch.tensor([context + answer])).logits[0, len(context) - 1 :].log_softmax(-1)
        )
        assert scores[row] == pytest.approx(plain[0, [3, 8]].tolist(), abs=1e-5)
        torch.testing.assert_close(logps[row][mask[row]], plain[range(len(answer)), answer])


@pytest.mark.parametrize(
    ("spread", "top_p", "top_k"), [(4, 0.9, 0), (0.3, 0.95, 0), (1, 0.8, 5), (3, 1, 0)]
)
def test_sampling_follows_transformers_distribution(spread, top_p, top_k):
    logits = torch.randn(1, 400, generator=torch.Generator().manual_seed(0)) * spread
    warped = TemperatureLogitsWarper(0.6)(None, logits)
    warped = TopKLogitsWarper(top_k)(None, warped) if top_k else warped
    expected = TopPLogitsWarper(float(top_p))(None, warped).softmax(-1)[0]

    draws = 8000
    settings = Continue([], 1, 0.6, top_p, top_k)
    counts = Counter(
        next_tokens(logits.expand(draws, -1), settings, [random.Random(0)] * draws).tolist()
    )
    found = torch.tensor([counts[token] / draws for token in range(400)])
    assert not found[expected == 0].any()
    assert ((found - expected).abs() <= 5 * (expected / draws).sqrt() + 2 / draws).all()


def test_only_allowed_tokens_are_generated():
    engine = TransformersEngine(tiny_model(), tiny_tokenizer(), 4)
    letters = engine.tokenizer.convert_tokens_to_ids(["A", "B"])
    reply, scores = ask(
        engine, [Continue(PROMPTS[0], 1, allowed=tuple(letters)), Score(PROMPTS[0], letters)]
    )
    assert reply.text == "AB"[scores[1] > scores[0]]


def test_long_rope_uses_its_long_factors_at_every_position():
    def phi(short_factor):
        rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 8}
        rope |= {"short_factor": [short_factor] * 4, "long_factor": [6.0] * 4}
        return tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=8)

    requests = [Continue(PROMPTS[0], 16), Score(PROMPTS[0], [3, 8])]
    switching, always_long = phi(1.0), phi(6.0)
    found, scores = ask(TransformersEngine(switching, tiny_tokenizer(), 4), requests)
    logits = always_long(torch.tensor([PROMPTS[0]])).logits[0, -1]
    assert scores == pytest.approx(logits.log_softmax(-1)[[3, 8]].tolist(), abs=1e-5)
    assert found == ask(TransformersEngine(always_long, tiny_tokenizer(), 4), requests)[0]
    assert not torch.allclose(switching(torch.tensor([PROMPTS[0]])).logits[0, -1], logits)


def test_memory_that_runs_out_in_sampling_leaves_no_row_past_its_end(monkeypatch):
    requests = [Continue(PROMPTS[0], 1), Continue(PROMPTS[1], 3, allowed=(7,))]
    engine = TransformersEngine(tiny_model(), tiny_tokenizer(), 2)
    expected, calls = ask(engine, requests), []

    def second_fails(*arguments):
        calls.append(arguments)
        assert len(calls) < 10
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return next_tokens(*arguments)

    monkeypatch.setattr("farl_models.engines.hf.next_tokens", second_fails)
    assert ask(engine, requests) == expected


def test_the_batch_halves_when_memory_runs_out():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    requests = [Continue(prompt, 5) for prompt in PROMPTS]
    expected = ask(TransformersEngine(model, tokenizer, 1), requests)

    def small_gpu(_, __, inputs):
        if len(inputs["logits_to_keep"]) > 2:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(small_gpu, with_kwargs=True)
    assert ask(TransformersEngine(model, tokenizer, 4), requests) == expected
