"""Every setting of a run, with its type, its limits and its default. `recipe.py` reads them from files and flags."""

import tomllib
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rankwise.errors import ignore


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _whole(value: Any) -> Any:
    """Let counts be written as 1e9 or 440_000."""
    if isinstance(value, str):
        try:
            number = Decimal(value)
            if abs(number) < 2**63 and number == int(number):
                return int(number)
        except (InvalidOperation, ArithmeticError):
            pass
    return _not_boolean(value)


def _project(value: Any) -> Any:
    """Beside log.tensorboard=false, log.wandb=false must not name a project."""
    if str(value).lower() in ("true", "on", "yes"):
        raise ValueError("should be entity/project")
    return None if str(value).lower() in ("false", "off", "no") else value


def split_list(text: str) -> list[str]:
    """From a,b or [a,b] or ["a", "b"]. Only within quotes is a comma text."""
    if text.startswith("[") and text.endswith("]"):
        with ignore(tomllib.TOMLDecodeError):
            return [str(item) for item in tomllib.loads(f"items = {text}")["items"]]
        text = text[1:-1]
    return [item.strip() for item in text.split(",") if item.strip()]


def _listed(value: Any) -> Any:
    items = split_list(value) if isinstance(value, str) else value
    return None if items == [] else items


Whole = Annotated[int, Field(ge=0, lt=2**53), BeforeValidator(_whole)]
Count = Annotated[Whole, Field(gt=0)]
Size = Annotated[Count, Field(le=2**24)]
Real = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[Real, Field(gt=0)]
Fraction = Annotated[Real, Field(le=1)]
Text = Annotated[str, Field(min_length=1)]
Paths = Text | Annotated[list[Text], Field(min_length=1)]
Arch = Literal["olmo2", "llama", "qwen3"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelConfig(Section):
    """Keys left as None are derived in `model/shape.py`."""

    arch: Arch = "olmo2"
    layers: Annotated[Count, Field(le=1024)] = 4
    width: Size = 128
    heads: Size = 4
    kv_heads: Size | None = None
    head_dim: Size | None = None
    hidden: Size | None = None
    vocab: Size | None = None
    tie_embeddings: bool = False
    context: Size | None = None
    norm_eps: Positive = 1e-6
    rope_theta: Positive = 500_000.0
    rope_factor: Annotated[Real, Field(ge=1)] = 1.0
    rope_low_freq: Positive = 1.0
    rope_high_freq: Positive = 4.0
    rope_original_context: Size = 8192
    init_from: Text | None = None


class DataConfig(Section):
    path: Paths | None = None
    weights: Annotated[list[Positive], Field(min_length=1)] | None = None
    val: Paths | None = None
    seq_len: Size = 256
    dtype: Literal["uint16", "uint32"] | None = None
    tokenizer: Text | None = None


class TrainConfig(Section):
    steps: Count | None = None
    tokens: Count | None = None
    batch: Size = 16
    micro_batch: Size | Literal["auto"] = "auto"
    seed: Whole = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    parallel: Literal["auto", "ddp", "fsdp", "hsdp"] = "auto"
    shard_ranks: Size | None = None
    compile: bool | Literal["auto"] = "auto"
    activation_checkpointing: bool | Literal["auto"] = "auto"
    keep_weights: bool | Literal["auto"] = "auto"
    keep_gradients: bool | Literal["auto"] = "auto"
    reduce_precision: Literal["fp32", "bf16"] = "fp32"
    deterministic: bool = False
    max_skips: Count = 10

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.tokens:
            raise ValueError(f"has both steps={self.steps} and tokens={self.tokens}; keep one of them")
        return self


class OptimConfig(Section):
    name: Literal["muon", "adamw"] = "muon"
    lr: Real = 1e-3
    muon_lr: Real = 0.02
    weight_decay: Real = 0.1
    # Decay is lr * weight_decay a step. At the default rates this shrinks Muon's matrices as fast as AdamW's.
    muon_weight_decay: Real = 0.005
    beta1: Annotated[Real, Field(lt=1)] = 0.9
    beta2: Annotated[Real, Field(lt=1)] = 0.95
    clip: Real = 1.0
    z_loss: Real = 0.0
    warmup: Whole = 100
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    min_lr_ratio: Fraction = 0.1
    decay_fraction: Fraction = 0.2


class CheckpointConfig(Section):
    every: Count = 1000
    keep: Count = 2


class EvalConfig(Section):
    every: Whole = 1000
    tokens: Count = 1_000_000
    tasks: Annotated[list[Text] | None, BeforeValidator(_listed)] = None


class LogConfig(Section):
    every: Count = 10
    wandb: Annotated[Text | None, BeforeValidator(_project)] = None
    tensorboard: bool = False


class Config(Section):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch * self.data.seq_len

    @property
    def steps(self) -> int:
        if self.train.tokens:
            return -(-self.train.tokens // self.tokens_per_step)
        return self.train.steps or 1000

    def flat(self) -> dict[str, Any]:
        """The settings by dotted key."""
        return {f"{name}.{key}": value for name, keys in self.model_dump().items() for key, value in keys.items()}
