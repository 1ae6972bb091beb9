import warnings

import pytest

from support import models


@pytest.mark.parametrize("argument", ["prompt", "negative_prompt"])
def test_a_prompt_is_said_to_be_cut_exactly_when_its_end_changes_nothing_in_stock(load, stock, argument):
    def embeds(pipe, text, tokens):
        prompts = {"prompt": "a", "negative_prompt": "a", argument: text}
        return pipe.encode_prompt(**prompts, max_sequence_length=tokens)[argument != "prompt"]

    ours, oracle, seen = load(degree=1), stock(), []
    for tokens in range(6, 12):
        is_cut = embeds(oracle, "a   heron", tokens).equal(embeds(oracle, "a   herox", tokens))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            models.assert_same(embeds(ours, "a   heron", tokens), embeds(oracle, "a   heron", tokens))
        assert sum("text length" in str(x.message) for x in caught) == is_cut
        seen.append(is_cut)
    assert set(seen) == {True, False}


def test_a_call_says_it_once(load):
    with pytest.warns(UserWarning, match="has 19 tokens and is cut to the text length, 8") as caught:
        load(degree=1)(**models.request(max_sequence_length=8))
    assert sum("text length" in str(x.message) for x in caught) == 1
