"""FARL steps with a real vLLM, colocated."""

import copy
from functools import partial

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from farl_core.prompting.thoughts import THINK_TAGS
from farl_core.question_sets import load_questions
from farl_trl import FARLTrainer, question_dataset
from tests.support.tiny import PLAIN_TEMPLATE, save_tiny_model
from tests.support.training import QUESTIONS, logged, long_rope, make, varied_reward

vllm = pytest.importorskip("vllm")
pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SHAPE = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2}
ENGINE = {"dtype": "bfloat16", "enforce_eager": True, "kv_cache_memory_bytes": 2**27}


@torch.no_grad()
def gap(model, prompts, completions, sampled_logps):
    """How far the model's log-probabilities are from those that vLLM sampled with."""
    gaps = []
    for prompt, tokens, sampled in zip(prompts, completions, sampled_logps, strict=True):
        logits = model(torch.tensor([prompt + tokens], device=model.device)).logits
        logps = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens]
        gaps.append((logps.cpu() - torch.tensor(sampled)).abs().mean())
    return torch.stack(gaps).mean().item()


def test_lora_rollouts_come_from_the_adapter_of_each_step(tmp_path, monkeypatch):
    """The model is a LongRoPE one, so vLLM must also take the policy's rotary factors."""
    engine = ENGINE | {"lora_target_modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]}
    monkeypatch.setattr("trl.generation.vllm_generation.LLM", partial(vllm.LLM, **engine))
    model = save_tiny_model(tmp_path / "model", **SHAPE | long_rope(900, head_dim=64))
    options = {
        "reward_funcs": varied_reward,
        "peft_config": LoraConfig(target_modules="all-linear"),
    }
    settings = {"use_vllm": True, "vllm_gpu_memory_utilization": 0.1, "max_steps": 3}
    settings |= {"use_cpu": not torch.cuda.is_available(), "prompts_per_step": 1}
    settings["per_device_train_batch_size"] = 4
    trainer = make(model, tmp_path / "out", FARLTrainer, options, **settings)
    generate, gaps = trainer._generate_single_turn, []

    def generate_and_compare(prompts, *rest):
        completions, logps, mask = generate(prompts, *rest)
        with trainer.model.disable_adapter():
            to_base = gap(trainer.model, prompts, completions, logps)
        gaps.append((gap(trainer.model, prompts, completions, logps), to_base))
        return completions, logps, mask

    trainer._generate_single_turn = generate_and_compare
    trainer.train()
    print("gaps to the policy and to the base model:", gaps)
    assert len(gaps) == 3
    assert all(policy < 0.05 and base > 5 * policy for policy, base in gaps[1:])


def test_rollouts_come_from_the_weights_after_npo(tmp_path, monkeypatch):
    monkeypatch.setattr("trl.generation.vllm_generation.LLM", partial(vllm.LLM, **ENGINE))
    model = save_tiny_model(tmp_path / "model", PLAIN_TEMPLATE, **SHAPE)
    options = {"eval_dataset": question_dataset(load_questions("chains", "validation", 2))}
    options["thought_marks"] = THINK_TAGS
    settings = {"use_vllm": True, "vllm_gpu_memory_utilization": 0.1, "vllm_max_model_length": 256}
    settings |= {"use_cpu": not torch.cuda.is_available(), "eval_strategy": "epoch"}
    trainer = make(model, tmp_path / "out", FARLTrainer, options, max_steps=2, **settings)
    plain = AutoModelForCausalLM.from_pretrained(model).to(trainer.model.device)
    generate, forget, llm = (
        trainer._generate_single_turn,
        trainer._algorithm.forget,
        trainer.vllm_generation.llm,
    )
    vllm_generate, before_npo, gaps, served = llm.generate, [], [], []

    def note_weights_and_forget(*args):
        before_npo.append(copy.deepcopy(trainer.model.state_dict()))
        forget(*args)

    def generate_and_compare(prompts, *rest):
        completions, logps, mask = generate(prompts, *rest)
        if before_npo:
            plain.load_state_dict(before_npo[-1])
            gaps.append([gap(each, prompts, completions, logps) for each in (trainer.model, plain)])
        return completions, logps, mask

    def note_prompts(*args, **kwargs):
        outputs = vllm_generate(*args, **kwargs)
        served.extend(tuple(output.prompt_token_ids) for output in outputs)
        return outputs

    trainer._algorithm.forget = note_weights_and_forget
    trainer._generate_single_turn = generate_and_compare
    llm.generate = note_prompts
    trainer.train()

    print("gaps to the weights after and before NPO:", gaps)
    assert len(logged(trainer, "npo/loss")) == len(gaps) == 2
    assert all(after < 0.05 and before > 5 * after for after, before in gaps)
    prompter = trainer.prompter
    expected = {tuple(prompter.encode(prompter.fresh(prompter.prompt(q)))) for q in QUESTIONS}
    assert set(served[:24]) == expected
    assert len(served) == 24 + 2
    assert all(prompter.tokenizer.decode(ids).endswith("<|assistant|><think>\n") for ids in served)
