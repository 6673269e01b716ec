"""`farl graph`: the shape of each clean thought's path through the model's hidden states."""

from typing import Any

import torch
from safetensors.torch import save_file

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Prompter
from farl_core.questions import Question
from farl_core.seeding import DEFAULT_SEED
from farl_core.traces import Condition
from farl_core.traces.storage import replacing
from farl_study.mechanism.anatomy import hidden_states
from farl_study.mechanism.contexts import line_spans
from farl_study.mechanism.session import AuditedSet, progress
from farl_study.results.analysis_folder import Store
from farl_study.results.mechanism import (
    FEWEST_GRAPHS,
    STEP_VECTORS,
    GraphedThought,
    GraphResult,
    Unmeasurable,
)
from farl_study.results.reasoning_graphs import (
    check_enough_steps,
    load_vectors,
    measure_graphs,
    vectors_file,
)

_RELATIVE_DEPTH = 0.9


def graph(
    audited: AuditedSet, limit: int = 100, nodes: int = 200, seed: int = DEFAULT_SEED
) -> GraphResult:
    """Wrong and unfinished thoughts count too: leaving them out would hide the ones that loop."""
    cases = audited.cases(Condition.CLEAN, lettered=False)[:limit]
    thoughts = [case.traces[Condition.CLEAN].thought or "" for case in cases]
    rows = [row for row, thought in enumerate(thoughts) if line_spans(thought)]
    if len(rows) < FEWEST_GRAPHS:
        raise Unmeasurable(
            f"{len(rows)} thoughts have a line of more than five characters, and a figure needs "
            f"{FEWEST_GRAPHS}. Audit more questions, or raise --limit."
        )
    check_enough_steps(sum(len(line_spans(thought)) for thought in thoughts), nodes)

    reader = audited.subject
    depth = max(1, int(_RELATIVE_DEPTH * reader.anatomy.layers))
    # The same steps have other hidden states after another prompt.
    reading = reader.settings() | {"layer": depth, "prompt": reader.run.settings.sample_prompt}
    store = Store.of(audited.run, audited.label, GraphResult.ANALYSIS)
    store.begin(reading | {"limit": limit, "nodes": nodes, "seed": seed}, audited.replace)
    vectors = Store.of(audited.run, audited.label, STEP_VECTORS).begin(reading, audited.replace)
    todo = [row for row in rows if not vectors_file(vectors.folder, row).exists()]
    for row in progress(todo, len(rows), f"{audited.label}: steps", "thought"):
        question = cases[row].question
        steps = step_vectors(reader.original(), reader.prompter, question, thoughts[row], depth)
        with replacing(vectors_file(vectors.folder, row)) as partial:
            save_file({"steps": steps}, partial, {"question_id": question.id})

    if finished := store.result(GraphResult):
        return finished
    measures, spread = measure_graphs([load_vectors(vectors.folder, r) for r in rows], nodes, seed)
    graphed = [
        GraphedThought(cases[row].question.id, cases[row].question.digest, row, measured)
        for row, measured in zip(rows, measures, strict=True)
    ]
    model, left_out = reader.run.settings.model, len(cases) - len(rows)
    return store.finish(GraphResult(model.name, nodes, seed, spread, left_out, graphed))


def step_vectors(
    model: Any, prompter: Prompter, question: Question, thought: str, depth: int
) -> torch.Tensor:
    """Steps x width: the mean hidden state of each line's tokens, read in their context."""
    text = prompter.thinking(prompter.prompt(question), thought)
    encoded = prompter.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    if len(encoded["input_ids"]) > model.config.max_position_embeddings:
        raise FarlError(
            f"The thought on {question.id} does not fit the context of the model that reads it. "
            "Give --read-by a run whose model has a longer one."
        )
    states = hidden_states(model, encoded["input_ids"], depth)
    offsets = torch.tensor(encoded["offset_mapping"]) - (len(text) - len(thought))
    lines = torch.tensor(line_spans(thought))
    # By overlap, since a line's last token often holds the line break too.
    within = ((offsets[:, 0] < lines[:, 1:]) & (offsets[:, 1] > lines[:, :1])).to(states)
    return (within @ states / within.sum(1, keepdim=True)).cpu()
