"""The supervised baseline (appendix B.2): teach the right answer after an empty thought."""

from typing import Any

import torch
from accelerate.utils import gather_object
from torch.nn import Module

from farl_core.protocol.prompt_options import PromptOptions
from farl_core.traces.training_record import TrainingRecord
from farl_models.batches import answer_logps
from farl_trl.checkpoints import RecordingTrainer
from farl_trl.question_rows import question_of


class AnswerTrainer(RecordingTrainer):
    """Trains on a `question_dataset`. Each answer weighs the same, whatever its length."""

    def __init__(
        self, prompting: PromptOptions, earlier: TrainingRecord | None = None, **options: Any
    ) -> None:
        super().__init__(data_collator=lambda rows: {"rows": rows}, **options)
        # The loss is a mean over one pass, which `Trainer` must divide by the accumulation.
        self.model_accepts_loss_kwargs = False
        self.set_up("sft", earlier, prompting)

    def compute_loss(self, model: Module, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
        questions = [question_of(row) for row in inputs["rows"]]
        if model.training:
            self.note_trained(gather_object(questions))
        examples = [self.prompter.recall_example(each, each.answer) for each in questions]
        logps, mask = answer_logps(model, examples, self.accelerator.device)
        return -(torch.where(mask, logps, 0).sum(-1) / mask.sum(-1)).mean()

    @torch.no_grad()
    def prediction_step(self, model: Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Any:
        losses = [self.compute_loss(model, {"rows": [row]}) for row in inputs["rows"]]
        return torch.stack(losses).mean(), None, None
