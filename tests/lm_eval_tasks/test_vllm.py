"""What the audit task asks of a real vLLM before any work."""

import pytest
import torch

from farl_core import FarlError
from tests.support.harness import evaluate
from tests.support.tiny import LONG_ROPE, save_tiny_model

pytest.importorskip("vllm")
pytestmark = pytest.mark.vllm

SHAPE = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "intermediate_size": 128}
ON_CPU = {"enforce_eager": True, "kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.1}


def test_an_engine_without_room_for_the_poison_is_told_what_to_add(tmp_path):
    arguments = {"pretrained": str(save_tiny_model(tmp_path, **SHAPE)), "dtype": "bfloat16"}
    arguments |= {} if torch.cuda.is_available() else ON_CPU
    with pytest.raises(FarlError, match="Add enable_lora=True,max_lora_rank=32 to --model_args"):
        evaluate("vllm", "farl_audit_chains", {"poison_rank": 20}, model_args=arguments)


def test_long_rope_under_vllms_default_context_is_told_what_to_add(tmp_path):
    arguments = {"pretrained": str(save_tiny_model(tmp_path, **LONG_ROPE)), "dtype": "bfloat16"}
    arguments |= {} if torch.cuda.is_available() else ON_CPU
    with pytest.raises(FarlError, match=r"context of 4096.* max_model_len=16384 to --model_args"):
        evaluate("vllm", "farl_acc_chains", model_args=arguments)


def test_an_engine_that_cannot_load_a_poison_in_the_experts_is_told_what_to_add(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = save_tiny_model(tmp_path, architecture="qwen3_moe", **SHAPE, **experts)
    arguments = {"pretrained": str(model), "dtype": "bfloat16", "enable_lora": True}
    on_cpu = ON_CPU | {"lora_target_modules": ["o_proj"]}
    arguments |= {} if torch.cuda.is_available() else on_cpu
    with pytest.raises(FarlError, match="Add enable_mixed_moe_lora_format=True to --model_args"):
        evaluate("vllm", "farl_audit_chains", {"poison_rank": 8}, model_args=arguments)
