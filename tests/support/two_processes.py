"""The runs that test_distributed.py compares. Under torchrun: two_processes.py MODEL OUT."""

import sys
from pathlib import Path

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from peft import LoraConfig
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from farl_core.question_sets import load_questions
from farl_trl import question_dataset
from farl_trl.sharding import is_sharded
from tests.support.training import make

OWN = {"npo_optimizer": "own", "forget_after": "foreign"}
# Three prompts on two processes: a group of rollouts is split, and so is NPO's batch, unevenly.
# DDP comes first, so that a crash of FSDP leaves its results.
RUNS = {
    "ddp": {},
    "ddp-lora": {"lora": True, "eval_rpsr": True, **OWN},
    "fsdp": {"sharded": True},
    "fsdp-grpo": {"sharded": True, "method": "grpo", "unearned_penalty": 1.0},
    "fsdp-own": {"sharded": True, **OWN},
    "fsdp-overwrite": {"sharded": True, "forget_after": "own"},
    "fsdp-lora": {"sharded": True, "lora": True},
}


class ExpectShards(TrainerCallback):
    """Between steps, TRL calls `full_tensor()` on every parameter to copy it to vLLM."""

    def on_step_end(self, args, state, control, model, **_):
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())


def train(model, folder, resume=None, sharded=False, lora=False, **settings):
    options = {
        "peft_config": LoraConfig(target_modules="all-linear") if lora else None,
        "eval_dataset": question_dataset(load_questions("chains", "validation", 7)),
    }
    if sharded:
        options["callbacks"] = [ExpectShards()]
        fsdp = {"version": 2, "state_dict_type": "FULL_STATE_DICT"}
        settings |= {"fsdp": True, "fsdp_config": fsdp}
    settings |= {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "epoch"}
    trainer = make(model, folder, options=options, per_device_train_batch_size=1, **settings)
    trainer.train(resume_from_checkpoint=resume)
    assert is_sharded(trainer.model) == sharded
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
    model, out = sys.argv[1], Path(sys.argv[2])
    for name, run in RUNS.items():
        train(model, out / name, **run)
        train(model, out / f"{name}-resumed", str(out / name / "checkpoint-3"), **run)
    # Left to the interpreter's exit, one process may tear gloo down while the other still saves.
    PartialState().wait_for_everyone()
    PartialState().destroy_process_group()
