import hashlib

from hypothesis import given
from hypothesis import strategies as st

from rankwise.tokenize.split import plan_split


def split(texts, fraction):
    documents = [(text, hashlib.sha256(text.encode()).digest()) for text in texts]
    plan = plan_split(documents, fraction)
    return [labelled for document in documents for labelled in plan.label(document)]


@given(st.lists(st.text(min_size=2), min_size=1), st.floats(1e-9, 0.999), st.randoms())
def test_neither_side_is_empty_and_input_order_does_not_matter(texts, fraction, random):
    labelled = split(texts, fraction)
    assert {side for side, text in labelled if text} == {"train", "val"}
    assert "".join(text for _, text in labelled) == "".join(texts)
    assert set(split(random.sample(texts, len(texts)), fraction)) == set(labelled)
    if len(set(texts)) > 1:
        assert [text for _, text in labelled] == texts
        assert len(set(labelled)) == len(set(texts))  # no copy of a document on the other side


def test_the_split_is_near_the_fraction_asked_for():
    texts = [f"document {number}" for number in range(10_000)]
    sides = [side for side, _ in split(texts, 0.1)]
    assert 900 < sides.count("val") < 1100
    assert {side for side, _ in split(texts, 0)} == {"train"}


def test_a_book_and_a_note_do_not_leave_the_note_to_train_on():
    for number in range(20):
        sides = {text[:4]: side for side, text in split(["book " * 10_000, f"note {number}"], 0.01)}
        assert sides == {"book": "train", "note": "val"}
