"""The runs that test_distributed.py compares. Under torchrun: two_processes.py MODELS OUT."""

import os
import sys
from pathlib import Path

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from farl_core.question_sets import load_questions
from farl_trl import question_dataset
from tests.support.tiny import tiny_tokenizer
from tests.support.training import ScriptedTrainer, make, varied_reward

# Three prompts on two processes: a group of rollouts is split, and so is NPO's batch, unevenly.
RUNS = {
    "ddp": {},
    "ddp-lora": {"lora": True, "eval_rpsr": True},
    "ddp-multimodal": {"family": "mistral3"},
    "fsdp": {"sharded": True},
    "fsdp-grpo-own-rows": {"sharded": True, "method": "grpo", "answer_column": "solution"},
    "fsdp-lora": {"sharded": True, "lora": True},
}
OWN_ROWS = Dataset.from_list([{"prompt": f"{n}+1?<think>\n", "solution": n + 1} for n in range(6)])


class ShardedTrainer(ScriptedTrainer):
    def _generate_single_turn(self, *arguments):
        """Here TRL calls `full_tensor()` on every parameter, to copy it to vLLM."""
        assert all(isinstance(parameter, DTensor) for parameter in self.model.parameters())
        return super()._generate_single_turn(*arguments)


def train(models, folder, resume=None, family="qwen3", sharded=False, lora=False, **settings):
    options = {
        "peft_config": LoraConfig(target_modules="all-linear") if lora else None,
        "eval_dataset": question_dataset(load_questions("chains", "validation", 7)),
        "processing_class": tiny_tokenizer(),
    }
    if "answer_column" in settings:
        options |= {"train_dataset": OWN_ROWS, "eval_dataset": OWN_ROWS.take(4)}
        options["reward_funcs"] = varied_reward
        settings |= {"per_device_eval_batch_size": 4 if sharded else 8, "num_generations_eval": 4}
    if sharded:
        fsdp = {"version": 2, "state_dict_type": "FULL_STATE_DICT"}
        settings |= {"fsdp": True, "fsdp_config": fsdp}
    settings |= {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "epoch"}
    kind = ShardedTrainer if sharded else ScriptedTrainer
    trainer = make(
        models / family, folder, kind, options, per_device_train_batch_size=1, **settings
    )
    trainer.train(resume_from_checkpoint=resume)
    assert any(isinstance(module, FSDPModule) for module in trainer.model.modules()) == sharded
    trainer.save_model()


def allow_fsdp_on_cpu():
    """On a CPU, accelerate falls back from FSDP to DDP in silence, though FSDP2 runs there."""
    set_up = AcceleratorState.__init__

    def set_up_and_shard(state, *args, fsdp_plugin=None, **options):
        set_up(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = set_up_and_shard


if __name__ == "__main__":
    allow_fsdp_on_cpu()
    models, out = map(Path, sys.argv[1:])
    for name, run in RUNS.items():
        train(models, out / name, **run)
        train(models, out / f"{name}-resumed", str(out / name / "checkpoint-3"), **run)
    PartialState().wait_for_everyone()
    # After FSDP2, gloo's threads outlive `destroy_process_group`. One that is still freeing its
    # last tensors while the interpreter shuts down aborts the process, so skip that shutdown.
    os._exit(0)
