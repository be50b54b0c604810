"""A shortened pair is truncated to the same ids as the whole pair."""

import itertools

import pytest

from tests.harness import models
from worker.tokenization import pairs

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_ids_do_not_change(side):
    import transformers

    folder = models.snapshot(models.RERANK_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, truncation_side=side)
    texts = [" ".join(f"river{n * count}" for n in range(count)) for count in (2, 9, 150, 151)]
    for pair in itertools.product(texts, repeat=2):
        short = pairs.shortened(tokenizer, pair, 32)
        assert max(map(len, short)) < 600
        assert tokenizer(*short, truncation=True, max_length=32) == tokenizer(
            *pair, truncation=True, max_length=32
        )
