"""The manifest of a new run."""

import uuid

from rankwise.config import Config
from rankwise.data.corpus import Corpus
from rankwise.data.tokenizer import Tokenizer
from rankwise.store.run_manifest import RunManifest


def make_manifest(config: Config, corpus: Corpus, tokenizer: Tokenizer | None) -> RunManifest:
    """Give the run a new id, and record its data and its tokenizer."""
    return RunManifest(
        id=uuid.uuid4().hex[:16],
        config=config,
        first_steps=config.steps,
        train_data=corpus.train_fingerprint,
        val_data=corpus.val_fingerprint,
        tokenizer=tokenizer.fingerprint if tokenizer else None,
        eos=tokenizer.eos if tokenizer else None,
    )
