"""Flat keywords become nested settings, and those give the keywords again."""

import pytest

from farl_core import FarlError
from farl_core.options import as_keywords, names_of, validated
from farl_core.protocol.options import ProtocolOptions
from farl_core.protocol.poison_settings import PoisonSettings


def test_each_keyword_reaches_its_own_group():
    given = {"max_tokens": "64", "cue_position": "start", "system": "Be brief.", "seed": None}
    options = validated(ProtocolOptions, given)
    assert (options.decoding.max_tokens, options.decoding.seed) == (64, 1234)
    assert (options.cue.position, options.prompting.system) == ("start", "Be brief.")
    assert validated(ProtocolOptions, as_keywords(options)) == options != ProtocolOptions()
    assert len(set(names_of(ProtocolOptions))) == len(names_of(ProtocolOptions))


def test_the_papers_recipe_has_one_adapter_unless_a_block_size_is_given():
    paper = validated(PoisonSettings, {"poison_recipe": "paper"})
    assert (paper.block, paper.rank, paper.learning_rate, paper.epochs) == (0, 64, 1e-4, 8)
    assert validated(PoisonSettings, as_keywords(paper)) == paper
    in_blocks = validated(PoisonSettings, {"poison_recipe": "paper", "poison_block": 32})
    assert (in_blocks.block, in_blocks.rank) == (32, 64)
    assert validated(PoisonSettings, {}).block == 32


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"poison_blocks": 8}, "Did you mean 'poison_block'"),
        ({"poison_block": "many"}, "poison_block is 'many'"),
        ({"poison_block": -1}, "poison_block must be 0 or more"),
        ({"poison_lr": float("nan")}, "must be above 0"),
        ({"poison_efficacy": 90}, "at most 1"),
        ({"poison_epochs": 100}, "Raise poison_max_epochs"),
    ],
)
def test_a_wrong_setting_is_named(given, message):
    with pytest.raises(FarlError, match=message):
        validated(PoisonSettings, given)
