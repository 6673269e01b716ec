"""Randomly initialised models and small tokenizers, built offline in well under a second."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from farl_core.prompting.prompts import question_message
from farl_core.question_sets import load_questions

BOS, EOS = "<s>", "</s>"
R1_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|><think>\n{% endif %}"
)
PLAIN_TEMPLATE = R1_TEMPLATE.replace("<think>\n", "")
# The two contexts of Phi-4-mini-reasoning, for `tiny_model`.
LONG_ROPE = {
    "architecture": "phi3",
    "hidden_size": 128,
    "head_dim": 64,
    "num_attention_heads": 2,
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "original_max_position_embeddings": 4096,
        "short_factor": [1.0] * 32,
        "long_factor": [6.0] * 32,
    },
}


def real_template(name):
    """A model maker's chat template, as TRL ships it."""
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def _vocabulary():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[BOS, EOS, "<think>", "</think>", "<|user|>", "<|assistant|>"],
        show_progress=False,
    )
    questions = load_questions("chains", limit=20)
    bpe.train_from_iterator([question_message(each)[0]["content"] for each in questions], trainer)
    bpe.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    return bpe.to_str()


def tiny_tokenizer(template=R1_TEMPLATE):
    """It encodes any text. Like R1's it adds a BOS of its own, and its think marks are special."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        bos_token=BOS,
        eos_token=EOS,
        pad_token=EOS,
        chat_template=template,
    )


def tiny_model(architecture="qwen3", seed=0, **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "vocab_size": len(tiny_tokenizer()),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 1024,
        "initializer_range": 0.1,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = AutoConfig.for_model(architecture, **settings | overrides)
        return AutoModelForCausalLM.from_config(config).eval()


def save_tiny_model(folder, template=R1_TEMPLATE, **options):
    tiny_model(**options).save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder
