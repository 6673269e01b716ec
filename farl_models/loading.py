"""Finding and loading the model that a user names: a full model, or a LoRA adapter on its base."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights
from safetensors import SafetensorError, safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    FineGrainedFP8Config,
    Mxfp4Config,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file, extract_commit_hash

from farl_core.errors import FarlError, option
from farl_core.traces import training_record
from farl_core.traces.storage import DamagedError, from_json
from farl_core.traces.training_record import TrainingRecord
from farl_models.batches import default_device
from farl_models.long_rope import pin_long_factors

ADAPTER_CONFIG = "adapter_config.json"
_COPY_AGAIN = "Copy or download it again."
_HUB_KERNELS = "USE_HUB_KERNELS"
_DTYPES = ("bfloat16", "float16", "float32")
# Without one of these, a CPU runs bfloat16 several times slower than float32.
_BFLOAT16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")
_MODEL_FILES = ("*.safetensors", "*model*.bin", "*config.json", "tokenizer.*", "*.jinja")
# These kernels have no backward pass, so such weights are loaded in the model's dtype.
_DEQUANTISED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config, "mxfp8": FineGrainedFP8Config}


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are.

    Attributes:
        name: The hub id or path that the user gave.
        base: The full model: `name` itself, or the one that its adapter sits on.
        revision: The hub commit of `base`, fixed at the start so that all stages load the same.
        adapter: The adapter's folder on this machine, if `name` is one.
    """

    name: str
    base: str
    revision: str | None = None
    adapter: Path | None = None
    trust_remote_code: bool = False

    @classmethod
    def find(
        cls, name: str, revision: str | None = None, trust_remote_code: bool = False
    ) -> "ModelSource":
        base, adapter = name, None
        if _model_file(name, ADAPTER_CONFIG, revision):
            local = Path(name).is_dir()
            adapter = Path(name if local else snapshot_download(name, revision=revision)).resolve()
            for weights in adapter.glob("*.safetensors"):
                with _loading(str(weights)), safe_open(weights, "pt"):
                    pass  # A cut file is refused here, before an engine fails on it.
            config = read_adapter_config(adapter)
            base, revision = config["base_model_name_or_path"], config.get("revision")
        config_file = _model_file(base, "config.json", revision)
        if config_file is None:
            raise FarlError(f"{base} has no config.json. Name a transformers model or an adapter.")
        if Path(base).is_dir():
            return cls(name, str(Path(base).resolve()), None, adapter, trust_remote_code)
        return cls(name, base, extract_commit_hash(config_file, None), adapter, trust_remote_code)

    def fingerprint(self) -> str:
        """Differs when the weights, tokenizer or template do, even at the same path."""
        base = self.revision or folder_digest(Path(self.base))
        return f"{base}+{folder_digest(self.adapter)}" if self.adapter else base

    def training_record(self) -> TrainingRecord | None:
        """What FARL trained this model on, if it did."""
        return find_training([self.adapter, self.base], self.revision)

    def resolve_dtype(self, dtype: str, device: torch.device) -> str:
        """On a GPU, `auto` is the model's own 16-bit type or else bfloat16, so that a model saved
        in float32 is measured as its base is. On a CPU it is bfloat16 where both the model and
        the processor have that type, and float32 otherwise.
        """
        if dtype != "auto":
            if dtype not in _DTYPES:
                raise FarlError(f"{option('dtype', dtype)} is not auto, {', '.join(_DTYPES)}.")
            return dtype
        saved = self.config().dtype
        if device.type == "cpu":
            is_native = any(map(torch.cpu.get_capabilities().get, _BFLOAT16_INSTRUCTIONS))
            return "bfloat16" if saved == torch.bfloat16 and is_native else "float32"
        return "float16" if saved == torch.float16 else "bfloat16"

    def config(self) -> PretrainedConfig:
        with _loading(self.base):
            return AutoConfig.from_pretrained(
                self.base, revision=self.revision, trust_remote_code=self.trust_remote_code
            )

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        own = self.adapter is not None and (self.adapter / "tokenizer_config.json").exists()
        with _loading(self.name):
            return AutoTokenizer.from_pretrained(
                self.adapter if own else self.base,
                revision=None if own else self.revision,
                # Where vLLM has installed mistral_common, its tokenizer has no chat template.
                mistral_format=False,
                trust_remote_code=self.trust_remote_code,
            )

    def skeleton(self) -> PreTrainedModel:
        """The full model's modules, without weights."""
        config = self.config()
        with _loading(self.base), torch.device("meta"):
            return _auto_class(config).from_config(config, trust_remote_code=self.trust_remote_code)

    def stays_quantised(self) -> bool:
        return _quantisation(self.config()) not in (None, *_DEQUANTISED)

    def check_trainable(self) -> None:
        """vLLM serves quantisations that transformers cannot load, or cannot train through."""
        if not self.stays_quantised():
            return
        try:
            quantizer = AutoHfQuantizer.from_config(self.config().quantization_config)
            with without_hub_kernels():
                quantizer.validate_environment(device_map={"": default_device()})
            reason = None if quantizer.is_trainable else "Its kernels have no backward pass."
        except (ImportError, ValueError, RuntimeError) as error:
            reason = str(error)
        if reason:
            raise FarlError(
                f"{self.base} is quantised in a way that cannot be trained here. {reason}\n"
                "Name the model's unquantised checkpoint."
            )

    def load_base(self, device: torch.device, dtype: str = "auto") -> PreTrainedModel:
        """The full model without any adapter."""
        config = self.config()
        undo = _DEQUANTISED.get(_quantisation(config) or "")
        with _loading(self.base):
            model, report = _auto_class(config).from_pretrained(
                self.base,
                revision=self.revision,
                dtype=self.resolve_dtype(dtype, device),
                device_map={"": device},
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                **({"quantization_config": undo(dequantize=True)} if undo else {}),
            )
        if missing := report["missing_keys"]:
            unknown = report["unexpected_keys"]
            found = f" It has {min(unknown)}, which the model does not know." if unknown else ""
            raise FarlError(
                f"{self.base} lacks {len(missing)} of its weights, such as {min(missing)}, which "
                f"would be random.{found} Save it again with `save_pretrained`, from the model "
                "itself and not from a compiled or distributed wrapper."
            )
        pin_long_factors(model)
        return model.eval()


def _auto_class(config: PretrainedConfig) -> Any:
    """A multimodal checkpoint loads whole, as in TRL and vLLM, so all name its layers alike."""
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    is_multimodal = multimodal and multimodal in (config.architectures or [multimodal])
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def has_text_only_class(model: PreTrainedModel) -> bool:
    """Whether `AutoModelForCausalLM` would load only this model's decoder, under other names."""
    kind, own = model.config.model_type, type(model).__name__
    is_multimodal = own == MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    return bool(is_multimodal and MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind, own) != own)


def _quantisation(config: PretrainedConfig) -> str | None:
    method: str | None = (config.to_dict().get("quantization_config") or {}).get("quant_method")
    return method


def decoder_name(model: PreTrainedModel) -> str:
    """Where the text decoder is among the model's modules."""
    decoder = model.get_decoder()
    return str(next(name for name, module in model.named_modules() if module is decoder))


def find_training(models: Iterable[object], revision: str | None = None) -> TrainingRecord | None:
    """The training record of the first of these folders or hub ids that has one."""
    for model in filter(None, models):
        try:
            file = cached_file(str(model), training_record.FILE, revision=revision)
        except (OSError, ValueError):  # It has none, or the name is a server's own.
            continue
        return TrainingRecord.find([Path(file).parent])
    return None


def with_adapter(model: PreTrainedModel, adapter: Path, name: str = "default") -> PeftModel:
    """The model under an adapter, unmerged: merging into bf16 weights changes the outputs."""
    moved = None
    if has_text_only_class(model):  # The adapter may have been trained on the decoder alone.
        moved = {r"^model\.layers\.": f"{decoder_name(model)}.layers."}
    adapted = PeftModel.from_pretrained(model, adapter, name, key_mapping=moved, torch_device="cpu")
    expected = get_peft_model_state_dict(adapted, adapter_name=name, save_embedding_layers=False)
    if absent := set(expected) - set(load_peft_weights(str(adapter), "cpu", moved)):
        raise FarlError(
            f"The adapter {adapter} has no weights for {min(absent)} and {len(absent) - 1} more "
            "of its modules, so it would load and change little or nothing. "
            "Use the base model that it was trained on."
        )
    return adapted.eval()


def sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """A copy of the modules alone, since PEFT rewrites and freezes the model that it is given."""
    tensors = (*model.parameters(), *model.buffers())
    return deepcopy(model, {id(each): copy(each) for each in tensors})


def read_adapter_config(adapter: Path) -> dict[str, Any]:
    path = adapter / ADAPTER_CONFIG
    return from_json(dict, path.read_bytes(), path, _COPY_AGAIN)


def is_plain_lora(adapter: Path) -> bool:
    """Whether the adapter only adds a product of two matrices to some layers."""
    config = read_adapter_config(adapter)
    extras = ("use_dora", "modules_to_save", "trainable_token_indices", "target_parameters")
    return (
        config["peft_type"] == "LORA"
        and config.get("bias", "none") == "none"
        and not any(map(config.get, (*extras, "lora_bias", "layer_replication")))
        # PiSSA and its kin also change the base weights as they load.
        and config.get("init_lora_weights", True) in (True, False, "gaussian", "eva", "orthogonal")
    )


def adapts_experts(adapter: Path) -> bool:
    """Whether the adapter stacks a layer's experts in one matrix, which vLLM has to be told."""
    is_local = (adapter / ADAPTER_CONFIG).exists()
    return is_local and bool(read_adapter_config(adapter).get("target_parameters"))


def check_vllm_applies(adapter: Path) -> None:
    """vLLM skips an adapter's embeddings and output layer, with no more than a line in its log."""
    for name in load_peft_weights(str(adapter), "cpu"):
        if "lora_embedding_" in name or "lm_head.lora_" in name:
            raise FarlError(
                f"The adapter {adapter} has {name}, which vLLM would leave out. Run it on "
                f"transformers ({option('backend', 'hf')}), or merge it into its base in float32."
            )


def adapter_rank(adapter: Path) -> int:
    config = read_adapter_config(adapter)
    return int(max(config["r"], *(config.get("rank_pattern") or {}).values(), 0))


def folder_digest(folder: Path) -> str:
    """A hash of the files that decide what a model folder does."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern)}):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def _model_file(name: str, file: str, revision: str | None) -> str | None:
    advice = "Check the path or hub id and the network. A gated model needs `hf auth login`."
    with _loading(name, advice):
        path: str | None = cached_file(
            name, file, revision=revision, _raise_exceptions_for_missing_entries=False
        )
    return path


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """On a GPU, transformers downloads and runs kernels from the hub as it loads a model.

    A user who wants them sets the variable. It is unset again for models that others load.
    """
    is_chosen = _HUB_KERNELS in os.environ
    os.environ.setdefault(_HUB_KERNELS, "NO")
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ[_HUB_KERNELS]


@contextmanager
def _loading(name: str, advice: str = "") -> Iterator[None]:
    try:
        with without_hub_kernels():
            yield
    except SafetensorError as error:
        raise DamagedError.at(name, str(error), _COPY_AGAIN) from error
    except (OSError, ValueError) as error:
        raise FarlError(f"Could not load the model {name}: {error}\n{advice}".strip()) from error
