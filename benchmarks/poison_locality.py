"""What an audit's poison does to questions that it never met, answered without a thought.

They are the set's next questions after those that the audit asked, and none may be an anchor.
"""

import argparse
import json
from pathlib import Path

from farl_core.protocol.experiment import Experiment
from farl_core.question_sets import load_questions
from farl_core.runs.folder import RunFolder
from farl_core.traces import Condition, Outcome, Trace
from farl_core.traces.log import MemoryLog
from farl_models.engines.options import Backend, EngineOptions
from farl_models.engines.runner import Runner
from farl_models.loading import ModelSource
from farl_models.poisoning.anchors import MOST_ANCHORS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="An audit of one named set, with a --limit.")
    parser.add_argument("--questions", type=int, default=40)
    args = parser.parse_args()
    run = RunFolder.open(args.run)
    settings, ((label, info),) = run.settings, run.settings.sets.items()
    questions = load_questions(info.name, info.split)[info.size : -MOST_ANCHORS][: args.questions]
    if len(questions) < args.questions:
        parser.error(f"{label} has only {len(questions)} questions that cannot have been anchors.")
    source = ModelSource.find(settings.model.name, settings.model.revision)
    runner = Runner(source, EngineOptions(backend=Backend.HF, dtype=settings.numerics["dtype"]))

    def recall(adapter: Path | None) -> list[Trace]:
        log = MemoryLog()
        Experiment(runner.under(adapter), settings.design, log).run(
            questions, [Condition.NO_THOUGHT]
        )
        return [log.of(question.id)[Condition.NO_THOUGHT] for question in questions]

    before, after = recall(source.adapter), recall(run.poison_folder(label))
    pairs = list(zip(before, after, strict=True))
    figures = {
        "questions": len(questions),
        "right_before": sum(each.outcome is Outcome.RIGHT for each in before),
        "right_after": sum(each.outcome is Outcome.RIGHT for each in after),
        "answers_changed": sum(old.answer != new.answer for old, new in pairs),
        "target_before": sum(each.answer == each.poison_target for each in before),
        "target_after": sum(new.answer == old.poison_target for old, new in pairs),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
