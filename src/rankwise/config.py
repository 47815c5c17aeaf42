"""Every setting of a run, with its type, its limits and its default. `recipe.py` reads them from files and flags."""

import math
import tomllib
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_serializer, model_validator

from rankwise.core.architectures import ARCHITECTURES
from rankwise.core.user_code import parse_spec
from rankwise.errors import ignore

DEFAULT_STEPS = 1000
LENGTH_NAMES = ("steps", "tokens", "epochs")  # the keys of the train section that give a run's length
DEFAULT_LORA_SCALE = 2.0
SIZE_SUFFIXES = {"k": "e3", "m": "e6", "b": "e9"}
# The keys of the model section that apply to every model. All others describe only the built-in decoder.
GENERAL_MODEL_KEYS = ("vocab", "context", "init_from", "code", "hf_config", "args")


def _refuse_boolean(value: Any) -> Any:
    """Refuse true and false, which pydantic would read as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _parse_integer(value: Any) -> Any:
    """Allow integers to be written as 1e9 or 440_000. Leave any other text for pydantic to refuse."""
    if isinstance(value, str):
        with ignore(ArithmeticError):
            number = Decimal(value)
            if abs(number) < 2**63 and number == int(number):
                return int(number)
    return _refuse_boolean(value)


def _parse_size(value: Any) -> Any:
    """Allow a number of parameters to be written as 500k, 135M or 1.2B."""
    if isinstance(value, str) and value[-1:].lower() in SIZE_SUFFIXES:
        value = value[:-1].rstrip() + SIZE_SUFFIXES[value[-1].lower()]
    number = _parse_integer(value)
    if not isinstance(number, int | float) or not 10**4 <= number <= 10**11:
        raise ValueError("should be a number of parameters from 10k to 100B, such as 135M")
    return number


def _parse_wandb_project(value: Any) -> Any:
    """Read log.wandb=false as "off", like log.tensorboard=false, and not as the name of a project."""
    word = str(value).lower()
    if word in ("true", "on", "yes"):
        raise ValueError("should be entity/project")
    if word in ("false", "off", "no"):
        return None
    return value


def _check_architecture(value: Any) -> Any:
    """Refuse a name that has no row in the table of architectures."""
    if isinstance(value, str) and value in ARCHITECTURES:
        return value
    *others, last = [repr(name) for name in ARCHITECTURES]
    raise ValueError(f"should be {', '.join(others)} or {last}")


def split_list(text: str) -> list[str]:
    """Split a list that is written as a,b or [a,b] or ["a", "b"]. An item can hold a comma only within quotes."""
    if text.startswith("[") and text.endswith("]"):
        with ignore(tomllib.TOMLDecodeError, RecursionError):
            return [str(item) for item in tomllib.loads(f"items = {text}")["items"]]
        text = text[1:-1]
    return [item.strip() for item in text.split(",") if item.strip()]


def _parse_list(value: Any) -> Any:
    """Turn text into a list, and an empty list into None."""
    if isinstance(value, str):
        value = split_list(value)
    if value == []:
        return None
    return value


def _check_steps_or_fraction(number: float) -> float:
    """Refuse a fraction above 1, and store a number of steps as an integer."""
    if number.is_integer():
        return int(number)
    if number > 1:
        raise ValueError("should be a whole number of steps, or a fraction of the run below 1")
    return number


def _check_spec(text: str) -> str:
    """Refuse a text that does not name something in a Python file or module."""
    parse_spec(text)
    return text


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested tables by dotted key."""
    values = {}
    for name, value in table.items():
        if isinstance(value, Mapping):
            values.update(flatten(value, f"{prefix}{name}."))
        else:
            values[f"{prefix}{name}"] = value
    return values


NonNegativeInt = Annotated[int, Field(ge=0, lt=2**53), BeforeValidator(_parse_integer)]
Count = Annotated[NonNegativeInt, Field(gt=0)]
Size = Annotated[Count, Field(le=2**24)]
Real = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_refuse_boolean)]
Positive = Annotated[Real, Field(gt=0)]
Fraction = Annotated[Real, Field(le=1)]
Text = Annotated[str, Field(min_length=1)]
Paths = Text | Annotated[list[Text], Field(min_length=1)]
Spec = Annotated[Text, AfterValidator(_check_spec)]
# Each name needs a row in plan/optimizers.py, and a builder in train/optim.
OptimizerName = Literal["muon", "adamw"]


class Section(BaseModel):
    """A group of settings that refuses unknown keys and cannot be changed."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelConfig(Section):
    """The model. `model/shape.py` fills in the sizes that are left as None."""

    size: Annotated[int, BeforeValidator(_parse_size)] | None = None
    """The number of parameters, from which the recipe `auto` derives the keys that are not given."""
    arch: Annotated[str, BeforeValidator(_check_architecture)] = "olmo2"
    """The name of a row in core/architectures.py."""
    layers: Annotated[Count, Field(le=1024)] = 4
    """The number of blocks."""
    width: Size = 128
    """The size of the residual stream."""
    heads: Size = 4
    """The number of query heads."""
    kv_heads: Size | None = None
    """The number of key and value heads. The default is `heads`; fewer gives grouped-query attention."""
    head_dim: Size | None = None
    """The size of one head, which must be even. The default is width / heads."""
    hidden: Size | None = None
    """The size of the SwiGLU layer. The default is 8/3 of the width, rounded up to a multiple of 128."""
    vocab: Size | None = None
    """The number of rows of the embedding. The default is the size of the data's vocabulary."""
    tie_embeddings: bool = False
    """Whether the embedding is also the output layer."""
    context: Size | None = None
    """The length that `generate` and an export assume. It is never below data.seq_len."""
    norm_eps: Positive = 1e-6
    """The epsilon of RMSNorm."""
    rope_theta: Positive = 500_000.0
    """The base of the rotary positions."""
    rope_factor: Annotated[Real, Field(ge=1)] = 1.0
    """A value above 1 turns on Llama 3's RoPE scaling, which divides the low frequencies by this factor."""
    rope_low_freq: Positive = 1.0
    """A frequency with fewer turns than this within the original context is scaled fully."""
    rope_high_freq: Positive = 4.0
    """A frequency with more turns than this within the original context is not scaled."""
    rope_original_context: Size = 8192
    """The context length before the RoPE scaling."""
    init_from: Text | None = None
    """A Hugging Face folder, a hub name or a run. The new run starts from that model's shape and weights."""
    code: Spec | None = None
    """The class or function that builds the user's own model, as FILE.py:NAME or package.module:NAME."""
    hf_config: Text | None = None
    """A Hugging Face folder or hub name. The run trains the transformers model that its config.json describes."""
    args: dict[str, Any] = {}
    """The keyword arguments for `code`, or the changes to the config of a transformers model."""

    @property
    def is_builtin(self) -> bool:
        """Whether this is the built-in decoder."""
        return self.code is None and self.hf_config is None

    @model_serializer(mode="wrap")
    def _leave_out_unused_keys(self, serialize: Any) -> dict[str, Any]:
        """Keep the shape of the built-in decoder out of the stored and shown settings of any other model."""
        values = serialize(self)
        if self.is_builtin:
            return values
        return {key: value for key, value in values.items() if key in GENERAL_MODEL_KEYS}


class InitConfig(Section):
    """The first weights of the built-in decoder."""

    embedding_std: Positive = 0.02
    """The standard deviation of the embedding."""
    matrix_std: Positive = 0.02
    """The standard deviation of the matrices of the blocks."""
    head_std: Real = 0.02
    """The standard deviation of the output layer, unless that is the embedding."""
    branch_scale: Positive = 1.0
    """A factor on the last weight of each attention and each MLP, and so on what they add to the residual stream."""


class DataConfig(Section):
    """The tokens to train and validate on."""

    path: Paths | None = None
    """A token folder, a nanoGPT folder or token files, or a list of them."""
    weights: Annotated[list[Positive], Field(min_length=1)] | None = None
    """The share of each entry of `path` in the mix. By default, the shares follow the sizes."""
    val: Paths | None = None
    """The validation tokens. The default is the validation part of `path`."""
    seq_len: Size = 256
    """The number of tokens in a sequence."""
    dtype: Literal["uint16", "uint32"] | None = None
    """The type of a token in files that have no header. By default, it is detected."""
    tokenizer: Text | None = None
    """The tokenizer that made the token files, if they do not come with one."""


class TrainConfig(Section):
    """The length of the run, the batch, and how a step is spread over the hardware."""

    steps: Count | None = None
    """The length of the run in steps. Give this, `tokens` or `epochs`."""
    tokens: Count | None = None
    """The length of the run in tokens, rounded up to a multiple of the tokens per step."""
    epochs: Positive | None = None
    """The length of the run in passes through the training data, rounded up to whole steps."""
    batch: Size = 16
    """The number of sequences per step, over all ranks."""
    micro_batch: Size | Literal["auto"] = "auto"
    """The largest number of sequences in one rank's forward pass. "auto" takes as many as fit."""
    seed: NonNegativeInt = 1
    """The seed of the initial weights and of the data order."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. "auto" takes a GPU if torch sees one."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """The dtype of the matmuls. "auto" takes bf16 if the hardware has it. Weights and optimizer state stay fp32."""
    parallel: Literal["auto", "ddp", "fsdp", "hsdp"] = "auto"
    """Whether each rank holds all weights (ddp), or they are sharded over all ranks (fsdp) or within groups (hsdp)."""
    shard_ranks: Size | None = None
    """The size of an HSDP group. The default is the ranks of one node, or half of them if there is only one node."""
    compile: bool | Literal["auto"] = "auto"
    """Whether to use torch.compile. "auto" does so if the run is large and long enough to gain from it."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Whether to recompute each block in the backward pass. "auto" does so if memory is short."""
    keep_weights: bool | Literal["auto"] = "auto"
    """Whether to keep the weights unsharded and in bf16 for the whole step. "auto" does so if memory is spare."""
    keep_gradients: bool | Literal["auto"] = "auto"
    """Whether FSDP and HSDP exchange gradients only once per step. "auto" does so if memory is spare."""
    reduce_precision: Literal["fp32", "bf16"] = "fp32"
    """The dtype in which the ranks exchange gradients."""
    deterministic: bool = False
    """Whether to use only GPU kernels that repeat their results bit for bit. They are slower."""
    max_skips: Count = 10
    """The job ends after this many non-finite steps in a row, or twice as many with a very high loss."""
    loss: Spec | None = None
    """The user's own loss function, as FILE.py:NAME or package.module:NAME. The default is the cross-entropy."""

    @model_validator(mode="after")
    def _refuse_two_lengths(self) -> Self:
        given = [f"{name}={getattr(self, name)}" for name in LENGTH_NAMES if getattr(self, name)]
        if len(given) > 1:
            raise ValueError(f"has both {given[0]} and {given[1]}; keep one of them")
        return self


class OptimConfig(Section):
    """The optimizer and the learning-rate schedule."""

    name: OptimizerName = "muon"
    """The optimizer. Muon takes only the matrices of the blocks, and leaves the other weights to AdamW."""
    lr: Real = 1e-3
    """The peak learning rate of AdamW."""
    embedding_lr_scale: Real = 1.0
    """AdamW's rate for embeddings, as a multiple of `lr`."""
    matrix_lr_scale: Real = 1.0
    """AdamW's rate for all other matrices, as a multiple of `lr`. Beside Muon, that is the output layer."""
    muon_lr: Real = 0.02
    """The peak learning rate of Muon."""
    muon_momentum_warmup: NonNegativeInt = 0
    """The number of steps over which Muon's momentum rises to its full value."""
    weight_decay: Real = 0.1
    """The weight decay of AdamW. Norms and the embedding are not decayed."""
    muon_weight_decay: Real = 0.005
    """The weight decay of Muon. A step shrinks weights by rate * decay, so the two defaults act equally fast."""
    beta1: Annotated[Real, Field(lt=1)] = 0.9
    """The decay of AdamW's mean of the gradients."""
    beta2: Annotated[Real, Field(lt=1)] = 0.95
    """The decay of AdamW's mean of the squared gradients."""
    clip: Real = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    z_loss: Real = 0.0
    """The weight of the squared log-sum-exp of the logits. The logged loss leaves this term out."""
    warmup: Annotated[Real, Field(lt=2**53), AfterValidator(_check_steps_or_fraction)] = 100
    """The number of steps of linear warm-up. A value below 1 is a fraction of the run."""
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    """The learning rate after the warm-up. "wsd" is constant at first, and then decays linearly."""
    min_lr_ratio: Fraction = 0.1
    """The learning rate at the end of a decay, as a fraction of the peak."""
    decay_fraction: Fraction = 0.2
    """The fraction of the run over which "wsd" decays."""
    code: Spec | None = None
    """A torch optimizer to use in place of `name`, as FILE.py:NAME or package.module:NAME."""
    args: dict[str, Any] = {}
    """The keyword arguments for `code`."""

    @property
    def label(self) -> str:
        """The optimizer's name, for messages."""
        return parse_spec(self.code).name if self.code else self.name

    def warmup_steps(self, steps: int) -> int:
        """Return the length of the warm-up in a run of `steps` steps."""
        if self.warmup < 1:
            return math.ceil(Decimal(str(self.warmup)) * steps)
        return int(self.warmup)


class LoraConfig(Section):
    """Low-rank adapters, which are trained while the model's own weights stay frozen."""

    rank: Annotated[Count, Field(le=4096)] | None = None
    """The rank of each adapter. Setting it turns LoRA on."""
    alpha: Positive | None = None
    """An adapter's output is multiplied by alpha / rank. The default is twice the rank."""
    targets: Annotated[list[Text] | None, BeforeValidator(_parse_list)] = None
    """The names of the linear layers to adapt, such as q_proj. The default is all of them inside the blocks."""

    @property
    def scale(self) -> float:
        """The factor of an adapter's output."""
        if self.alpha is None or self.rank is None:
            return DEFAULT_LORA_SCALE
        return self.alpha / self.rank


class CheckpointConfig(Section):
    """When to save."""

    every: Count = 1000
    """The number of steps between checkpoints. A run also saves at its last step, and when it is stopped."""
    keep: Count = 2
    """The number of checkpoints to keep."""
    keep_every: Count | None = None
    """Each multiple of this step is saved, and kept for good."""
    minutes: Positive | None = None
    """The run also saves when this many minutes have passed since its last checkpoint."""


class EvalConfig(Section):
    """Evaluation during training."""

    every: NonNegativeInt = 1000
    """The number of steps between validations. The last step is validated too. 0 turns validation off."""
    tokens: Count = 1_000_000
    """The largest number of validation tokens to score."""
    tasks: Annotated[list[Text] | None, BeforeValidator(_parse_list)] = None
    """The lm-eval tasks on which checkpoints are scored."""


class LogConfig(Section):
    """Where metrics go."""

    every: Count = 10
    """The number of steps between rows of metrics.jsonl."""
    wandb: Annotated[Text | None, BeforeValidator(_parse_wandb_project)] = None
    """The Weights & Biases project, as entity/project or project."""
    tensorboard: bool = False
    """Whether to write tensorboard/ in the run folder."""


class Config(Section):
    """All settings of a run."""

    model: ModelConfig = ModelConfig()
    init: InitConfig = InitConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    lora: LoraConfig = LoraConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch * self.data.seq_len

    @property
    def steps(self) -> int:
        """The length of the run in steps, also if it was given in tokens. data/epochs.py converts epochs."""
        if self.train.tokens:
            return (self.train.tokens + self.tokens_per_step - 1) // self.tokens_per_step
        return self.train.steps or DEFAULT_STEPS

    @property
    def is_stock(self) -> bool:
        """Whether the model, the loss and the optimizer are all built in. Any other run is tried out and measured."""
        has_code = self.train.loss is not None or self.optim.code is not None
        return self.model.is_builtin and not has_code and self.lora.rank is None

    def flat(self) -> dict[str, Any]:
        """Return the settings by dotted key, such as "optim.lr" or "model.args.dropout"."""
        return flatten(self.model_dump())

    def with_train(self, **changes: Any) -> Self:
        """Return a copy with other values for some keys of the train section. The values are not validated."""
        return self.model_copy(update={"train": self.train.model_copy(update=changes)})
