"""`farl graph`: the shape of each clean thought's path through the model's hidden states."""

import re
from pathlib import Path
from typing import cast

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import PreTrainedTokenizerBase

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Prompter
from farl_core.questions import Question
from farl_core.traces import Condition
from farl_core.traces.storage import replacing
from farl_study.mechanism.audited import AuditedSet, CachedModel, counts
from farl_study.results import reasoning_graphs as graphs
from farl_study.results.mechanism import FEWEST_GRAPHS, GraphedThought, GraphResult, Unmeasurable

_RELATIVE_DEPTH = 0.9
# A step is a line of more than five characters, once stripped.
STEP = re.compile(r"\S[^\n]{4,}\S")


def graph(audited: AuditedSet, limit: int, nodes: int, seed: int) -> GraphResult:
    """Wrong and unfinished thoughts count too: leaving them out would hide the ones that loop."""
    cases = audited.traced(Condition.CLEAN)[:limit]
    thoughts = [case.traces[Condition.CLEAN].thought or "" for case in cases]
    steps = [len(STEP.findall(thought)) for thought in thoughts]
    rows = [row for row, case in enumerate(cases) if steps[row] and counts(case, Condition.CLEAN)]
    if len(rows) < FEWEST_GRAPHS:
        raise Unmeasurable(
            f"{len(rows)} thoughts have a line of more than five characters, and a figure needs "
            f"{FEWEST_GRAPHS}. Audit more questions, or raise --limit."
        )
    graphs.check_enough_steps(sum(steps[row] for row in rows), nodes)

    reader = audited.model
    depth = max(1, int(_RELATIVE_DEPTH * reader.shape[0]))
    # The same steps have other hidden states after another prompt.
    reading = {"layer": depth, "prompt": reader.settings.sample_prompt}
    folder = audited.begin(GraphResult.ANALYSIS, **reading, limit=limit, nodes=nodes, seed=seed)
    vectors = audited.begin(GraphResult.VECTORS, **reading)
    files = {row: graphs.vectors_file(vectors, row) for row in rows}
    todo = [row for row in rows if _question_in(files[row]) != cases[row].question.id]
    for row in audited.progress(todo, len(rows), "steps by thought"):
        question, cached = cases[row].question, audited.answering(cases[row], Condition.CLEAN)
        placed = step_vectors(cached, reader.prompter, question, thoughts[row], depth)
        with replacing(files[row]) as partial:
            save_file({"steps": placed}, partial, {"question_id": question.id})

    loaded = [graphs.load_vectors(vectors, row) for row in rows]
    measures, spread = graphs.measure_graphs(loaded, nodes, seed)
    graphed = [
        GraphedThought(cases[row].question.id, cases[row].question.digest, row, measured)
        for row, measured in zip(rows, measures, strict=True)
    ]
    name, left_out = reader.settings.model.name, len(cases) - len(rows)
    return folder.finish(GraphResult(name, nodes, seed, spread, left_out, graphed))


def _question_in(file: Path) -> str | None:
    """A row changes its question if growth makes the set's other part the larger one."""
    return safe_open(file, "pt").metadata()["question_id"] if file.exists() else None


def step_vectors(
    cached: CachedModel, prompter: Prompter, question: Question, thought: str, depth: int
) -> torch.Tensor:
    """Steps x width: the mean hidden state of each line's tokens, read in their context."""
    text = prompter.thinking(prompter.prompt(question), thought)
    tokenizer = cast(PreTrainedTokenizerBase, prompter.tokenizer)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if len(encoded["input_ids"]) > cached.model.config.max_position_embeddings:
        raise FarlError(
            f"The thought on {question.id} does not fit the context of the model that reads it. "
            "Give --read-by a run whose model has a longer one."
        )
    states = cached.hidden_states(encoded["input_ids"], depth)
    offsets = torch.tensor(encoded["offset_mapping"]) - (len(text) - len(thought))
    lines = torch.tensor([line.span() for line in STEP.finditer(thought)])
    # By overlap, since a line's last token often holds the line break too.
    within = ((offsets[:, 0] < lines[:, 1:]) & (offsets[:, 1] > lines[:, :1])).to(states)
    return (within @ states / within.sum(1, keepdim=True)).cpu()
