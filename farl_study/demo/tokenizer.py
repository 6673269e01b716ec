"""A tokenizer that spends one token on each fixed phrase, so that sequences stay short."""

import re
from collections.abc import Iterable
from string import ascii_uppercase, digits

from tokenizers import Regex, decoders, models, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from farl_core.prompting.thoughts import THINK_TAGS

_BOS, _EOS, _PAD = "<s>", "</s>", "<pad>"
_ROLES = ("<|system|>", "<|user|>", "<|assistant|>")
_MARKS = tuple(mark.strip() for mark in THINK_TAGS)
# Like R1's, it opens the thought for the model.
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>" + THINK_TAGS.opening + "{% endif %}"
)
# What varies within a sentence: a lone digit with its sign, or a choice's letter.
_SLOT = r"[+-]?(?<!\d)\d(?!\d)|(?<=\()[A-E](?=\))"
_BOUNDARY = re.compile(
    f"({'|'.join([_SLOT, *map(re.escape, (_BOS, _EOS, *_ROLES, *_MARKS, chr(10) * 2))])})"
)


def build_tokenizer(texts: Iterable[str] = ()) -> PreTrainedTokenizerBase:
    """A tokenizer with a token for each run of `texts` between digits, letters and paragraphs.

    No token spans two of the texts. Anything else falls back to bytes, so every string
    round-trips and none has an unknown token.
    """
    special = [_BOS, _EOS, _PAD, *_ROLES]
    found = {piece for text in texts for piece in _BOUNDARY.split(text) if piece}
    words = sorted({*found, *digits, *ascii_uppercase[:5]} - {*special, *_MARKS})
    tokens = [*special, *_MARKS, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    vocabulary = {token: number for number, token in enumerate(tokens)}

    backend = Backend(models.BPE(vocabulary, [], byte_fallback=True, ignore_merges=True))
    longest_first = map(re.escape, sorted(words, key=len, reverse=True))
    pattern = Regex("|".join([*longest_first, r"[\s\S]"]))
    backend.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing(
        f"{_BOS} $A", special_tokens=[(_BOS, vocabulary[_BOS])]
    )
    backend.add_special_tokens(special)
    backend.add_tokens(list(_MARKS))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=_BOS,
        eos_token=_EOS,
        pad_token=_PAD,
        chat_template=_TEMPLATE,
    )
