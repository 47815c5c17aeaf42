"""Which tokens a loss is taken on."""

from dataclasses import dataclass

from rankwise.config import DataConfig
from rankwise.core.console import log
from rankwise.data.corpus import Corpus, open_corpus
from rankwise.data.stream import TokenStream
from rankwise.errors import UserError
from rankwise.store.run_manifest import RunManifest


@dataclass(frozen=True)
class Text:
    name: str
    corpus: Corpus
    is_own: bool  # it is the run's

    @property
    def stream(self) -> TokenStream:
        """As data.val takes a folder: its validation tokens, or all if it has none."""
        return self.corpus.val or self.corpus.train


def open_text(path: str, dtype: str | None) -> Text:
    try:
        corpus = open_corpus(DataConfig.model_validate({"path": path, "dtype": dtype}), "--data ")
    except UserError as error:
        raise UserError(str(error).replace("data.dtype=", "--dtype ").replace("data.dtype", "--dtype")) from None
    text = Text(path, corpus, is_own=False)
    if len(text.stream) < 2:
        raise UserError(f"--data {path} has {len(text.stream)} tokens, too few to score. Give more.")
    return text


def open_own_text(run: str, manifest: RunManifest) -> Text:
    if manifest.val_data is None:
        raise UserError(f"{run} has no validation data. Give --data or --tasks.")
    try:
        corpus = open_corpus(manifest.config.data)
    except UserError as error:
        raise UserError(f"The data of {run} is not as it was: {error} If it has moved, give it as --data.") from None
    if corpus.val_fingerprint != manifest.val_data:
        log.warning(f"The validation data of {run} has changed since it was trained.")
    return Text(run, corpus, is_own=True)
