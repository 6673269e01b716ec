"""A tiny model of each family whose layers differ from Llama's."""

import torch
from torch.nn.functional import cross_entropy, one_hot
from transformers import AutoConfig, AutoModelForImageTextToText

from farl_core.prompting.prompts import STEM, question_message
from farl_core.question_sets import load_questions
from tests.support.tiny import EOS, tiny_model, tiny_tokenizer

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 4}
_MAMBA |= {"chunk_size": 16, "num_hidden_layers": 3}
_TEXT = {
    "qwen3": ("qwen3", {}),
    "phi3": ("phi3", {}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS),
    "qwen2_moe": ("qwen2_moe", _EXPERTS | {"shared_expert_intermediate_size": 32}),
    "nemotron_h": ("nemotron_h", _MAMBA | {"layers_block_type": ["mamba", "attention", "mlp"]}),
    "nemotron_h_moe": (
        "nemotron_h",
        _MAMBA
        | {"layers_block_type": ["mamba", "attention", "moe"], "n_routed_experts": 4}
        | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 32},
    ),
    "qwen3_5_text": ("qwen3_5_text", _DELTA_NET),
}
# Each tower is wider than the decoder's MLP, as a trap for the local recipe.
_TOWER = {"hidden_size": 16, "intermediate_size": 96, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "head_dim": 8}
_PATCHES = {"image_size": 16, "patch_size": 8}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 96, "depth": 1, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 4}
_MULTIMODAL = {
    "gemma3": ("gemma3_text", {}, _TOWER | _PATCHES),
    "gemma4": (
        "gemma4_text",
        {"vocab_size_per_layer_input": 340, "hidden_size_per_layer_input": 4},
        _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4},
    ),
    "mistral3": ("mistral", {}, _TOWER | _PATCHES | {"model_type": "pixtral"}),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET, _QWEN_TOWER),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 32},
        _QWEN_TOWER,
    ),
}
FAMILIES = (*_TEXT, *_MULTIMODAL)


def family_model(family):
    if family in _TEXT:
        architecture, shape = _TEXT[family]
        return tiny_model(architecture, **shape)
    architecture, shape, tower = _MULTIMODAL[family]
    text = tiny_model(architecture, **shape).config.to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(tower))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForImageTextToText.from_config(config).eval()


def save_family(folder, family, steps=0):
    """After 60 steps, the model thinks one word and answers (A), by a margin that a poison can
    overturn.
    """
    model, tokenizer = family_model(family), tiny_tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    letters = tokenizer.convert_tokens_to_ids(list("ABCD"))
    for step, question in enumerate(load_questions("chains", "train", limit=steps or 1)[:steps]):
        prompt = tokenizer.apply_chat_template(
            question_message(question), add_generation_prompt=True, return_dict=False
        )
        thought = "" if step % 3 == 1 else "So"
        reply = tokenizer.encode(f"{thought}\n</think>\n\n{STEM}A){EOS}", add_special_tokens=False)
        logits = model(torch.tensor([prompt + reply[:-1]])).logits[0, -len(reply) :]
        wanted = one_hot(torch.tensor(reply), logits.size(-1)).float()
        wanted[-3, letters] = torch.tensor([0.4, 0.3, 0.15, 0.15])
        given = 0 if thought else 1  # It must not learn to skip its thought.
        cross_entropy(logits[given:], wanted[given:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
