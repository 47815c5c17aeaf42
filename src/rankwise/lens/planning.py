"""From a request and what its folder holds already, to the prompts that each shard has still to do."""

from collections.abc import Sequence
from pathlib import Path

from rankwise.core import files, hub, lock
from rankwise.core.console import log
from rankwise.data.tokenizer import HUB_FILES, LEGACY_FILES
from rankwise.errors import UserError
from rankwise.lens import checkpoint
from rankwise.lens.accumulator import JacobianSums, Named, Origin
from rankwise.lens.corpus import PromptCorpus
from rankwise.lens.fingerprint import template_fingerprint, tokenizer_fingerprint
from rankwise.lens.folder import FitFolder, FitPlan
from rankwise.lens.options import Options
from rankwise.lens.prompts import Prompt, PromptEncoder, choose
from rankwise.lens.source import ModelSource

TEXT_LENGTH = 128
LABEL_POSITIONS = 4
CHARACTERS_A_TOKEN = 12  # generous, since a text file's passages are cut at half their limit or later
SCORED = {"text": "plain text", "prompt": "prompts", "response": "responses"}


def open_corpus(data: Sequence[Path], options: Options) -> PromptCorpus:
    shape = "prompt-only" if options.generate and options.corpus_format == "auto" else options.corpus_format
    corpus = PromptCorpus(data, shape, CHARACTERS_A_TOKEN * (options.max_seq_len or TEXT_LENGTH))
    if options.generate:
        if corpus.kind == "text":
            raise UserError(f"--generate answers prompts, and {corpus.name} is plain text. Leave the flag out.")
        corpus.kind = "prompt"
    elif corpus.kind == "prompt":
        log.warning(
            f"{corpus.name} is read as prompts without responses (a bare label is not one), so the lens is fitted on "
            "the prompts' own tokens, boilerplate included. --generate fits it on responses sampled from the model."
        )
    return corpus


def make_plan(
    source: ModelSource, corpus: PromptCorpus, folder: FitFolder, options: Options, ranks: int, device: str | None
) -> FitPlan:
    """Writes nothing. A plan without shards has nothing left to do."""
    origin, prompts = _choose(source, corpus, options)
    done = load_sums(folder)
    _check_same_fit(done, origin, prompts, folder.path)
    if not done.settled and folder.lens.exists():  # its checkpoint is gone, and it is about to be replaced
        _check_same_fit(checkpoint.load(folder.lens), origin, prompts, folder.lens)
    too_long = _too_long(prompts, done, origin, options)
    shards = _deal([prompt for prompt in prompts if prompt.id not in too_long], done, options.until_error, ranks)
    if done.settled and shards:
        log.info(f"{len(done.settled):,} of the {len(prompts):,} prompts are done already.")
    tokenizer = options.tokenizer and str(options.tokenizer)
    if tokenizer and tokenizer != "bytes" and not Path(tokenizer).is_file():
        tokenizer = str(hub.fetch(tokenizer, HUB_FILES + LEGACY_FILES).absolute())
    return FitPlan(
        model=str(source.folder),
        tokenizer=tokenizer or None,
        origin=origin,
        device=device,
        dtype=options.dtype,
        dim_batch=options.dim_batch,
        checkpoint_every=options.checkpoint_every,
        until_error=options.until_error,
        prompts=len(prompts) - len(too_long),
        shards=shards,
        too_long=too_long,
    )


def after_enough(folder: FitFolder, plan: FitPlan) -> FitPlan:
    """The prompts that the other shards finished meanwhile may have raised the error above the goal again."""
    prompts = [prompt for shard in plan.shards for prompt in shard]
    return plan.model_copy(update={"shards": _deal(prompts, load_sums(folder), plan.until_error, len(plan.shards))})


def set_up(folder: FitFolder, plan: FitPlan, *, sharded: bool) -> None:
    folder.enough.unlink(missing_ok=True)
    if sharded:
        folder.logs.mkdir(exist_ok=True)
        if folder.checkpoint.exists() and not folder.shard_checkpoints():
            folder.shard(0).path.mkdir(exist_ok=True)
            files.publish(folder.checkpoint, folder.shard(0).checkpoint)
    folder.write_plan(plan)
    folder.record_start(plan.prompts, [len(shard) for shard in plan.shards])


def load_sums(folder: FitFolder) -> JacobianSums:
    """All that the folder's checkpoints hold."""
    top = checkpoint.load(folder.checkpoint) if folder.checkpoint.exists() else JacobianSums(Origin())
    if not (shards := folder.shard_checkpoints()):
        return top
    merged, known = top.settled, not top.imported
    del top
    sums = checkpoint.merge(shards)
    if not (known and merged <= sums.settled):
        raise UserError(
            f"{folder.checkpoint} has prompts that the shard folders beside it lack. "
            "Remove all the shard folders to go on from that file, or move it away to go on from them."
        )
    return sums


def wait_for_earlier_shards(folder: FitFolder) -> None:
    """The shards of a killed launcher take a moment to save, and what they save must be in the plan."""
    for shard in folder.shards():
        with lock.claim(shard.path):
            pass


def _too_long(prompts: list[Prompt], done: JacobianSums, origin: Origin, options: Options) -> dict[str, str]:
    """They enter no checkpoint, so a later attempt with more memory can still add them."""
    if (limit := options.skip_longer_than) is None:
        return {}
    room, verb = (options.response_window_len + 1, "may reach") if options.generate else (0, "has")
    settled = done.settled
    too_long = {
        prompt.id: f"{prompt.record} {verb} {length:,} tokens, more than --skip-longer-than {limit}"
        for prompt in prompts
        if prompt.id not in settled
        and (length := min(len(prompt.tokens) + room, origin.settings["max_seq_len"])) > limit
    }
    if len(too_long) == len(prompts):
        raise UserError(f"--skip-longer-than {limit} leaves no prompt to fit on. Raise it, or lower --max-seq-len.")
    if too_long:
        log.warning(
            f"--skip-longer-than {limit} leaves out {len(too_long):,} of the {len(prompts):,} prompts, "
            "so the lens leans towards short ones."
        )
    return too_long


def _deal(prompts: list[Prompt], done: JacobianSums, until_error: float | None, ranks: int) -> list[list[Prompt]]:
    settled = done.settled
    left = [] if done.is_enough(until_error) else [prompt for prompt in prompts if prompt.id not in settled]
    return [left[number::ranks] for number in range(min(ranks, len(left)))]


def _choose(source: ModelSource, corpus: PromptCorpus, options: Options) -> tuple[Origin, list[Prompt]]:
    layers = options.pick_layers(source.config.num_hidden_layers)
    length = min(options.max_seq_len or (TEXT_LENGTH if corpus.kind == "text" else source.context), source.context)
    if options.max_seq_len and options.max_seq_len > length:
        log.info(f"{source.name} takes at most {length} tokens, so --max-seq-len is {length}.")
    if length <= options.skip_first + 1:
        raise UserError(
            f"--skip-first {options.skip_first} leaves no position to score in {length} tokens. "
            f"Give {length - 2} or less{', or a higher --max-seq-len' if length < source.context else ''}."
        )
    cutting = PromptEncoder(source.tokenizer, options.skip_first, length, options.response_window_len, options.generate)
    prompts, fingerprint = choose(corpus, cutting, options.seed, options.offset, options.num_prompts)
    source.check_tokens([max(prompt.tokens) for prompt in prompts])
    scored = "sampled responses" if options.generate else SCORED[corpus.kind]
    settings = {
        "d_model": source.config.hidden_size,
        "source_layers": layers.sources,
        "target_layer": layers.target,
        "scored": scored,
        "skip_first": options.skip_first,
        "max_seq_len": length,
        "response_window_len": options.response_window_len if scored.endswith("responses") else None,
        "tokenizer": tokenizer_fingerprint(source.tokenizer),
        "chat_template": None if corpus.kind == "text" else template_fingerprint(source.tokenizer),
    }
    positions = sum(len(prompt.tokens) - 1 - prompt.start for prompt in prompts) / len(prompts)
    each = f"up to {options.response_window_len:,}" if options.generate else f"on average {positions:,.0f}"
    log.info(f"Scoring {scored}: {each} positions in each of {len(prompts):,} prompts.")
    if scored == "responses" and positions < min(LABEL_POSITIONS, options.response_window_len):
        log.warning("Responses this short may be labels. --generate samples responses in their place.")
    model = Named(name=Path(source.name).name or source.folder.name, fingerprint=source.fingerprint)
    return Origin(model=model, corpora=[Named(name=corpus.name, fingerprint=fingerprint)], settings=settings), prompts


def _check_same_fit(done: JacobianSums, origin: Origin, prompts: list[Prompt], path: Path) -> None:
    way_out = "Repeat the earlier settings to go on, or give another --output-dir."
    if done.imported:
        raise UserError(
            f"{path} holds a fit by another program, which does not say what prompts it has used. "
            "Give another --output-dir; `rankwise lens merge` can join the two afterwards."
        )
    if difference := done.origin.difference(origin):
        raise UserError(f"{path} was fitted with {difference[0]}, and this asks for {difference[1]}. {way_out}")
    for corpus in done.origin.corpora:
        if corpus.fingerprint != origin.corpora[0].fingerprint:
            raise UserError(
                f"{path} was fitted on {corpus.name} (contents {corpus.fingerprint[:8]}), and this asks for "
                f"{origin.corpora[0].name} ({origin.corpora[0].fingerprint[:8]}). {way_out}"
            )
    if others := done.settled - {prompt.id for prompt in prompts}:
        raise UserError(
            f"{path} has {len(others):,} prompts that are not among these {len(prompts):,}: it was fitted with another "
            f"--seed or --offset, or a higher --num-prompts. {way_out}"
        )
