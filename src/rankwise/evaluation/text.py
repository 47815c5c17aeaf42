"""Opening the tokens on which a loss is measured."""

from dataclasses import dataclass

from rankwise.config import DataConfig
from rankwise.core.console import log, plural
from rankwise.data.chat_data import ChatData
from rankwise.data.checksums import refuse_damaged
from rankwise.data.corpus import Corpus, open_corpus
from rankwise.data.stream import TokenStream
from rankwise.errors import UserError
from rankwise.store.run_manifest import RunManifest

MIN_TOKENS = 2  # one to predict from, and one to predict


@dataclass(frozen=True)
class EvalText:
    name: str  # for messages
    corpus: Corpus
    belongs_to_run: bool

    @property
    def stream(self) -> TokenStream | ChatData:
        """The validation tokens, or all tokens if there are none. data.val reads a folder in the same way."""
        return self.corpus.val or self.corpus.train

    @property
    def has_chats(self) -> bool:
        return isinstance(self.stream, ChatData)


def open_given_text(path: str, dtype: str | None) -> EvalText:
    """Open the tokens that --data names."""
    corpus = open_corpus(DataConfig.model_validate({"path": path, "dtype": dtype}), "--data ", "--dtype ")
    refuse_damaged(corpus.files)
    text = EvalText(path, corpus, belongs_to_run=False)
    if len(text.stream) < MIN_TOKENS:
        raise UserError(f"--data {path} has {plural(len(text.stream), 'token')}, too few to score. Give more data.")
    return text


def open_validation_text(run: str, manifest: RunManifest) -> EvalText:
    """Open a run's own validation data."""
    if manifest.val_data is None:
        raise UserError(f"{run} has no validation data. Give --data or --tasks.")
    try:
        corpus = open_corpus(manifest.config.data)
    except UserError as error:
        raise UserError(f"The data of {run} cannot be opened: {error} If it has moved, give it as --data.") from None
    refuse_damaged(corpus.files)
    if corpus.val_fingerprint != manifest.val_data:
        log.warning(f"The validation data of {run} has changed since the run was trained.")
    return EvalText(run, corpus, belongs_to_run=True)
