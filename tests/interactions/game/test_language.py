import numpy as np
import pytest
import torch

import conceptlens as cl
from tests.literal import all_coalitions

GPT = "hf:distilbert/distilgpt2"


def log_odds(bundle, prompt, continuation):
    """One unpadded pass for one prompt."""
    tokens = prompt or [bundle.tokenizer.bos_token_id]
    with torch.no_grad():
        steps = bundle.model(torch.tensor([tokens + continuation])).logits[0].double().softmax(1)
    p = np.prod([steps[len(tokens) - 1 + k, token].item() for k, token in enumerate(continuation)])
    return np.log(p / (1 - p))


@pytest.mark.parametrize("target", ["Paris", " New York City"])
def test_every_mask_equals_a_literal_pass(hub, target):
    bundle = hub(GPT)
    words = [bundle.tokenizer.encode(word) for word in ("Eiffel", " lives", " in")]
    said = bundle.tokenizer.encode(" " + target.strip())
    expected = [
        log_odds(
            bundle, [t for word, kept in zip(words, mask, strict=True) if kept for t in word], said
        )
        for mask in all_coalitions(3)
    ]
    e = cl.explain(bundle, "Eiffel lives in", target=target)
    assert e.interactions.values == pytest.approx(expected, abs=1e-3)
    assert (e.target_name, e.baseline) == (" " + target.strip(), "removal")


def test_the_default_target_is_the_next_token(hub):
    e = cl.explain(hub(GPT), "the United States of")
    assert e.target_name == " America"


def test_a_script_without_spaces(hub):
    bundle, text = hub(GPT), "我喜欢电影"
    e = cl.explain(bundle, text, target=13)
    assert e.players == ("我", "喜欢", "电影")
    assert e.interactions.values[0b101] == pytest.approx(
        log_odds(bundle, bundle.tokenizer.encode("我电影"), [13]), abs=1e-3
    )


def test_the_continuation_counts_towards_the_length(hub):
    with pytest.raises(cl.ConceptLensError, match="1,024"):
        cl.explain(hub(GPT), "so", target=" very" * 1100)
