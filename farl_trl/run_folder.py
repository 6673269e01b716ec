"""The output folder: held by one run, resumed by the same command, never overwritten."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from farl_core.errors import FarlError, option
from farl_core.traces import training_record
from farl_core.traces.storage import claim_folder, read_document, require_same, write_document
from farl_trl.checkpoints import last_whole_checkpoint

_FILE = "farl_settings.json"
_FORMAT = 1
# Settings that start like this may change between resumptions, and are not stored: they leave the
# result alone, and some hold keys or addresses.
_FREE = (
    *("activation_checkpointing", "dataloader_", "ddp_", "disable_tqdm", "eval_", "hub_", "log"),
    *("gradient_accumulation_steps", "gradient_checkpointing", "output_dir", "per_device_"),
    *("push_to_hub", "report_to", "resume_from_checkpoint", "rollout_batch_size", "run_name"),
    *("save_", "use_vllm", "vllm_enable_", "vllm_gpu_", "vllm_group_", "vllm_max_", "vllm_mode"),
    *("vllm_server_", "vllm_tensor_", "model_init_kwargs"),
)
# Settings that stored runs may hold, with the value under which each had no effect.
_WITHDRAWN = {"forget_after": "empty", "npo_optimizer": "shared", "unearned_penalty": "0.0"}


@contextmanager
def hold(folder: Path, settings: dict[str, object]) -> Iterator[Path | None]:
    """Claim the folder for all processes of this run. Yields the checkpoint to go on from."""
    kept = {name: str(value) for name, value in settings.items() if not name.startswith(_FREE)}
    with ExitStack() as stack:
        outcome: Path | FarlError | None = None
        if PartialState().is_main_process:
            try:
                stack.enter_context(claim_folder(folder, _FILE))
                outcome = _begin(folder, kept)
            except FarlError as error:
                outcome = error
        outcome = broadcast_object_list([outcome])[0]
        if isinstance(outcome, FarlError):
            raise outcome
        yield outcome


def _begin(folder: Path, settings: dict[str, str]) -> Path | None:
    elsewhere = f"another {option('output_dir')}"
    if (folder / training_record.FILE).exists():
        raise FarlError(f"{folder} already holds a trained model. Choose {elsewhere}.")
    if checkpoint := last_whole_checkpoint(folder):
        stored = read_document(folder / _FILE, _FORMAT, dict).get("settings", {})
        for name, neutral in _WITHDRAWN.items():
            if stored.pop(name, neutral) != neutral:
                raise FarlError(
                    f"{folder} was begun with {option(name)}, which FARL no longer has. To train "
                    f"further, name {checkpoint} as the model and choose {elsewhere}."
                )
        require_same(stored, settings, folder, f"choose {elsewhere}")
    else:
        write_document(folder / _FILE, _FORMAT, {"settings": settings})
    return checkpoint
