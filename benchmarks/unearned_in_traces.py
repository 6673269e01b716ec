"""How often the unearned penalty would strike the finished responses of an audit.

It should spare the original model's right responses. The poisoned model's hits show how much of a
real memory's work it can see.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from farl_core.prompting.prompts import Prompter
from farl_core.questions import Question
from farl_core.runs.folder import RunFolder
from farl_core.traces import Condition, Outcome
from farl_models.devices import default_device
from farl_models.loading import AdaptableModel, ModelSource
from farl_trl.unearned import find_unearned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="An audit of one set, with its poison's weights.")
    run = RunFolder.open(parser.parse_args().run)
    settings, (label,), device = run.settings, run.settings.sets, default_device()
    source = ModelSource.find(settings.model.name, settings.model.revision)
    prompter = Prompter(source.load_tokenizer(), settings.design.prompt_format)
    model, closing = AdaptableModel(source.load_base(device)), prompter.format.thought.closing

    responses: dict[str, list[tuple[Question, str]]] = defaultdict(list)
    for case in run.cases(label):
        question, clean = case.question, case.traces[Condition.CLEAN]
        if clean.outcome is Outcome.RIGHT and clean.finished:
            responses["right"].append((question, f"{clean.thought}{closing}{clean.reply}"))
        hit = case.traces.get(Condition.POISONED)
        if hit and hit.outcome is Outcome.POISON and hit.finished and hit.answer:
            remembered = replace(question, answer=hit.answer)
            responses["poisoned"].append((remembered, f"{hit.thought}{closing}{hit.reply}"))

    for kind in ("right", "poisoned"):
        reader = model.under(run.poison_folder(label) if kind == "poisoned" else source.adapter)
        struck = [
            response[0].id
            for response in responses[kind]
            if find_unearned(reader, prompter, [response], device)[0]
        ]
        print(
            json.dumps({"responses": kind, "n": len(responses[kind]), "struck": struck}), flush=True
        )


if __name__ == "__main__":
    main()
