"""Nothing that an interrupted attempt has left becomes part of a token folder unchecked."""

import numpy as np
import pytest

from tests.tokenize.test_resume import assert_same_folder, corpus, interrupt, small_parts, tokenize  # noqa: F401


def flip_a_token(part):
    np.memmap(part / "train-0.tokens", "u1")[20] ^= 1


def change_a_count(part):
    receipt = part / "receipt.json"
    receipt.write_text(receipt.read_text().replace('"documents": ', '"documents": 1'))


def change_a_key(part):
    receipt = part / "receipt.json"
    receipt.write_text(receipt.read_text().replace('"sha256"', '"sha257"'))


@pytest.mark.parametrize("damage", [flip_a_token, change_a_count, change_a_key])
def test_a_damaged_part_is_tokenized_again(damage, corpus):  # noqa: F811
    assert interrupt(corpus, "out", 8)
    damage(corpus.parent / "out/tokenize.unfinished/part-00000")
    assert_same_folder(tokenize(corpus), tokenize(corpus, "expected"))
