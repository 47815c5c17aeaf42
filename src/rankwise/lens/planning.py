"""Planning a fit: from the options and from what its folder already holds, to the prompts that each shard must do."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rankwise.core import files, lock
from rankwise.core.console import log
from rankwise.errors import UserError
from rankwise.lens import checkpoint
from rankwise.lens.accumulator import FitInput, JacobianSums, Origin, ScoredPart
from rankwise.lens.corpus import CorpusKind, PromptCorpus
from rankwise.lens.fingerprint import template_fingerprint, tokenizer_fingerprint
from rankwise.lens.folder import FitFolder, FitPlan
from rankwise.lens.options import Options, split_words
from rankwise.lens.prompts import Prompt, PromptEncoder, choose_prompts
from rankwise.lens.source import ModelSource
from rankwise.lens.token_text import format_words, token_text
from rankwise.lens.words import find_token
from rankwise.model.find import offline_tokenizer_name

DEFAULT_TEXT_LENGTH = 128  # tokens
MIN_RESPONSE_POSITIONS = 4  # responses that are shorter on average may be labels
CHARACTERS_PER_TOKEN = 12  # generous, because a text file's passages may be cut at half of their limit
SCORED_PARTS = {
    CorpusKind.TEXT: ScoredPart.TEXT,
    CorpusKind.PROMPTS: ScoredPart.PROMPTS,
    CorpusKind.RESPONSES: ScoredPart.RESPONSES,
}


def open_corpus(data: Sequence[Path], options: Options) -> PromptCorpus:
    """Open the files of --data, and check that their kind suits the options."""
    corpus_format = options.corpus_format
    if options.generate and corpus_format == "auto":
        corpus_format = "prompt-only"
    passage_length = CHARACTERS_PER_TOKEN * (options.max_seq_len or DEFAULT_TEXT_LENGTH)
    corpus = PromptCorpus(data, corpus_format, passage_length, options.format)
    if options.generate:
        if corpus.kind is CorpusKind.TEXT:
            raise UserError(f"--generate answers prompts, but {corpus.name} is plain text. Leave the flag out.")
        corpus.kind = CorpusKind.PROMPTS
    elif corpus.kind is CorpusKind.PROMPTS:
        log.warning(
            f"{corpus.name} is read as prompts without responses (a bare label is not a response). So the lens is "
            "fitted on the prompts' own tokens, including boilerplate. "
            "--generate fits it on responses sampled from the model."
        )
    return corpus


def make_plan(
    source: ModelSource, corpus: PromptCorpus, folder: FitFolder, options: Options, ranks: int, device: str | None
) -> FitPlan:
    """Plan the work that is left, without writing anything. A plan without shards has nothing left to do."""
    origin, prompts = _choose_inputs(source, corpus, options)
    saved = load_sums(folder)
    done_ids = saved.done_ids
    _check_same_fit(saved, origin, prompts, folder.path)
    if not done_ids and folder.lens.exists():  # its checkpoint is gone, and this fit would replace the lens
        _check_same_fit(checkpoint.load(folder.lens), origin, prompts, folder.lens)

    too_long = _find_too_long(prompts, done_ids, origin, options)
    included = [prompt for prompt in prompts if prompt.id not in too_long]
    shards = _assign_to_shards(included, saved, options.until_error, ranks)
    if done_ids and shards:
        log.info(f"{len(done_ids):,} of the {len(prompts):,} prompts are done already.")

    tokenizer = None
    if options.tokenizer:
        tokenizer = offline_tokenizer_name(str(options.tokenizer))
    return FitPlan(
        model=str(source.folder),
        tokenizer=tokenizer,
        origin=origin,
        device=device,
        dtype=options.dtype,
        dim_batch=options.dim_batch,
        checkpoint_every=options.checkpoint_every,
        until_error=options.until_error,
        prompts=len(included),
        shards=shards,
        trust_code=options.trust_code,
        too_long=too_long,
    )


def replan_after_goal_met(folder: FitFolder, plan: FitPlan) -> FitPlan:
    """Plan again after a shard has found --until-error met.

    The prompts that the other shards finished meanwhile may have raised the error above the goal again.
    """
    prompts = [prompt for shard in plan.shards for prompt in shard]
    shards = _assign_to_shards(prompts, load_sums(folder), plan.until_error, len(plan.shards))
    return plan.model_copy(update={"shards": shards})


def set_up(folder: FitFolder, plan: FitPlan, *, sharded: bool) -> None:
    """Write the plan, and prepare the folder for the shards to start."""
    folder.enough.unlink(missing_ok=True)
    if sharded:
        folder.logs.mkdir(exist_ok=True)
        if folder.checkpoint.exists() and not folder.shard_checkpoints():
            # The fit has had no shard folders so far, so shard 0 takes over its checkpoint.
            first_shard = folder.shard(0)
            first_shard.path.mkdir(exist_ok=True)
            files.publish(folder.checkpoint, first_shard.checkpoint)
    folder.write_plan(plan)
    folder.record_start(plan.prompts, [len(shard) for shard in plan.shards])


def load_sums(folder: FitFolder) -> JacobianSums:
    """Return the sum of everything that the folder's checkpoints hold."""
    top_level = JacobianSums(Origin())
    if folder.checkpoint.exists():
        top_level = checkpoint.load(folder.checkpoint)
    shard_checkpoints = folder.shard_checkpoints()
    if not shard_checkpoints:
        return top_level

    top_level_ids = top_level.done_ids
    has_unknown_prompts = bool(top_level.imported)
    del top_level  # to free its matrices before the shards' are read
    sums = checkpoint.merge(shard_checkpoints)
    if has_unknown_prompts or not top_level_ids <= sums.done_ids:
        raise UserError(
            f"{folder.checkpoint} has prompts that the shard folders beside it lack. "
            "Remove all the shard folders to resume from that file, or move the file away to resume from the shards."
        )
    return sums


def wait_for_earlier_shards(folder: FitFolder) -> None:
    """Wait for the shards of a killed launcher. They take a moment to save, and the plan must include their work."""
    for shard in folder.shards():
        with lock.claim(shard.path):
            pass


def _choose_inputs(source: ModelSource, corpus: PromptCorpus, options: Options) -> tuple[Origin, list[Prompt]]:
    """Choose all prompts of the fit, and describe what it is made from."""
    layers = options.pick_layers(source.config.num_hidden_layers)
    tokens = _pick_tokens(source, options)
    max_seq_len = _pick_max_seq_len(source, corpus, options)
    encoder = PromptEncoder(
        source.tokenizer, options.skip_first, max_seq_len, options.response_window_len, options.generate
    )
    prompts, corpus_fingerprint = choose_prompts(corpus, encoder, options.seed, options.offset, options.num_prompts)
    source.check_tokens([max(prompt.tokens) for prompt in prompts])

    scored = SCORED_PARTS[corpus.kind]
    if options.generate:
        scored = ScoredPart.SAMPLED_RESPONSES
    _log_scored_positions(scored, prompts, options)

    settings: dict[str, Any] = {
        "d_model": source.config.hidden_size,
        "source_layers": layers.sources,
        "target_layer": layers.target,
        "scored": scored.value,
        "skip_first": options.skip_first,
        "max_seq_len": max_seq_len,
        "response_window_len": None,
        "tokenizer": tokenizer_fingerprint(source.tokenizer),
        "chat_template": None,
    }
    if scored in (ScoredPart.RESPONSES, ScoredPart.SAMPLED_RESPONSES):
        settings["response_window_len"] = options.response_window_len
    if scored is not ScoredPart.TEXT:
        settings["chat_template"] = template_fingerprint(source.tokenizer)
    if tokens:
        settings["tokens"] = [list(pair) for pair in tokens.items()]
    origin = Origin(
        model=FitInput(name=Path(source.name).name or source.folder.name, fingerprint=source.fingerprint),
        corpora=[FitInput(name=corpus.name, fingerprint=corpus_fingerprint)],
        settings=settings,
    )
    return origin, prompts


def _pick_tokens(source: ModelSource, options: Options) -> dict[int, str]:
    """Return the text of each token of --tokens, by ascending id."""
    if options.tokens is None:
        return {}
    words = split_words(options.tokens, "--tokens")
    width = source.config.hidden_size
    if len(words) >= width:
        raise UserError(
            f"--tokens has {len(words):,} words, but the lens of all tokens costs only as much as {width:,}. "
            "Leave --tokens out."
        )
    ids = {find_token(source.tokenizer, word, source.vocab, "--tokens") for word in words}
    tokens = {token: token_text(source.tokenizer, token) for token in sorted(ids)}
    log.info(f"Fitting only the vectors of {format_words(tokens.values())}.")
    return tokens


def _pick_max_seq_len(source: ModelSource, corpus: PromptCorpus, options: Options) -> int:
    if options.max_seq_len:
        length = min(options.max_seq_len, source.context)
        if length < options.max_seq_len:
            log.info(f"{source.name} takes at most {length} tokens, so --max-seq-len is {length}.")
    elif corpus.kind is CorpusKind.TEXT:
        length = min(DEFAULT_TEXT_LENGTH, source.context)
    else:
        length = source.context

    if length <= options.skip_first + 1:
        fix = f"Give {length - 2} or less"
        if length < source.context:
            fix += ", or a higher --max-seq-len"
        raise UserError(f"--skip-first {options.skip_first} leaves no position to score in {length} tokens. {fix}.")
    return length


def _log_scored_positions(scored: ScoredPart, prompts: list[Prompt], options: Options) -> None:
    positions = fmean(prompt.window.scored for prompt in prompts)
    amount = f"on average {positions:,.0f}"
    if scored is ScoredPart.SAMPLED_RESPONSES:
        amount = f"up to {options.response_window_len:,}"
    log.info(f"Scoring {scored}: {amount} positions in each of {len(prompts):,} prompts.")
    if scored is ScoredPart.RESPONSES and positions < min(MIN_RESPONSE_POSITIONS, options.response_window_len):
        log.warning("The responses are so short that they may be labels. --generate samples responses in their place.")


def _check_same_fit(saved: JacobianSums, origin: Origin, prompts: list[Prompt], path: Path) -> None:
    """Refuse to resume if the saved sums come from another model, corpus, setting or choice of prompts."""
    if saved.imported:
        raise UserError(
            f"{path} holds a fit by another program, which does not say which prompts it has used. "
            "Give another --output-dir. `rankwise lens merge` can join the two fits afterwards."
        )
    fix = "Repeat the earlier settings to resume, or give another --output-dir."
    mismatch = saved.origin.find_mismatch(origin)
    if mismatch:
        raise UserError(f"{path} was fitted with {mismatch.first}, but this command asks for {mismatch.second}. {fix}")
    (corpus,) = origin.corpora
    for saved_corpus in saved.origin.corpora:
        if saved_corpus.fingerprint != corpus.fingerprint:
            raise UserError(
                f"{path} was fitted on {saved_corpus.name} (contents {saved_corpus.fingerprint[:8]}), "
                f"but this command asks for {corpus.name} ({corpus.fingerprint[:8]}). {fix}"
            )
    other_ids = saved.done_ids - {prompt.id for prompt in prompts}
    if other_ids:
        raise UserError(
            f"{path} has {len(other_ids):,} prompts that are not among these {len(prompts):,}. It was fitted with "
            f"another --seed or --offset, or a higher --num-prompts. {fix}"
        )


def _find_too_long(prompts: list[Prompt], done_ids: set[str], origin: Origin, options: Options) -> dict[str, str]:
    """Return the id of each prompt that --skip-longer-than leaves out, with the reason.

    No checkpoint records these prompts, so a later start with more memory can still add them.
    """
    limit = options.skip_longer_than
    if limit is None:
        return {}
    response_length = 0
    verb = "has"
    if options.generate:
        response_length = options.response_window_len + 1
        verb = "may reach"

    too_long = {}
    for prompt in prompts:
        length = min(len(prompt.tokens) + response_length, origin.settings["max_seq_len"])
        if length > limit and prompt.id not in done_ids:
            too_long[prompt.id] = f"{prompt.record} {verb} {length:,} tokens, more than --skip-longer-than {limit}"
    if len(too_long) == len(prompts):
        raise UserError(f"--skip-longer-than {limit} leaves no prompt to fit on. Raise it, or lower --max-seq-len.")
    if too_long:
        log.warning(
            f"--skip-longer-than {limit} leaves out {len(too_long):,} of the {len(prompts):,} prompts, "
            "so the lens is biased towards short prompts."
        )
    return too_long


def _assign_to_shards(
    prompts: list[Prompt], saved: JacobianSums, until_error: float | None, ranks: int
) -> list[list[Prompt]]:
    """Divide the prompts that are not done among at most `ranks` shards, in turn."""
    if saved.meets_error_goal(until_error):
        return []
    done_ids = saved.done_ids
    remaining = [prompt for prompt in prompts if prompt.id not in done_ids]
    return [remaining[shard::ranks] for shard in range(min(ranks, len(remaining)))]
