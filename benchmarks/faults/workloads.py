"""The jobs that the campaign disturbs, and their inputs. Each is so small that it takes about a second."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.faults.folders import Lens, Reader, Run, Tokens
from tests.tiny import SETTINGS, WORDS, write_corpus
from tests.tokenize.chats import assistant, make_tokenizer, user, write_records

STEPS = 20
MODEL = " ".join(f"{key}={value}" for key, value in SETTINGS.items() if key.startswith("model."))
SCHEDULE = (
    f"train.steps={STEPS} train.batch=4 train.device=cpu train.precision=fp32 optim.warmup=4 "
    "checkpoint.every=4 checkpoint.keep=2 eval.every=10 eval.tokens=100 log.every=1"
)
PRETRAIN = f"train tiny {SCHEDULE} data.seq_len=16 data.path=inputs/tokens"
FINE_TUNE = f"train sft {SCHEDULE} data.seq_len=64 data.path=inputs/chats model.init_from=inputs/base"
FORK_STEP = 4
BRANCH = f"train --from inputs/base@{FORK_STEP} train.steps={STEPS}"
OWN_MODEL = "model.code=inputs/model.py:Model model.args.width=16 model.args.heads=2 model.args.hidden=32"
TOKENIZE = "tokenize --tokenizer inputs/tokenizer --val-fraction 0.1 --workers 2"
FIT = (
    "lens fit --model inputs/base --data inputs/text.jsonl --device cpu --num-prompts 8 --checkpoint-every 2 "
    "--max-seq-len 24 --skip-first 4 --dim-batch 20"
)
SITE = """
partition = "gpu"
gpus_per_node = 1
gres = "gpu:a6000"
cpus_per_gpu = 1
max_time = "1:00:00"
rendezvous_host = "127.0.0.1"
"""
ONE_RANK = ("command", "rank-0")
TWO_RANKS = (*ONE_RANK, "rank-1")
ON_SLURM = ("driver", "srun")


@dataclass(frozen=True)
class Workload:
    command: str  # without --out
    reader: Reader
    roles: tuple[str, ...]  # of its processes
    weight: int  # how often it is chosen

    @property
    def data(self) -> str | None:
        """The token folder that it trains on."""
        if not isinstance(self.reader, Run):
            return None
        return "inputs/chats" if self.command.startswith(FINE_TUNE) else "inputs/tokens"

    @property
    def inherited_work(self) -> int:
        """The steps that the job has before it starts. A branch has those of its parent."""
        return FORK_STEP if self.command.startswith(BRANCH) else 0

    @property
    def is_on_slurm(self) -> bool:
        return "driver" in self.roles


def _training(command: str, roles: tuple[str, ...], weight: int) -> Workload:
    return Workload(command, Run(STEPS), roles, weight)


WORKLOADS = {
    "pretrain": _training(f"{PRETRAIN} {MODEL}", ONE_RANK, 4),
    "pretrain-ddp": _training(f"{PRETRAIN} {MODEL} optim.name=muon train.parallel=ddp --ranks 2", TWO_RANKS, 4),
    "pretrain-fsdp": _training(f"{PRETRAIN} {MODEL} optim.name=adamw train.parallel=fsdp --ranks 2", TWO_RANKS, 4),
    "chat": _training(f"{FINE_TUNE} --ranks 2", TWO_RANKS, 4),
    "chat-lora": _training(f"{FINE_TUNE} lora.rank=2", ONE_RANK, 4),
    "own-model": _training(
        f"{PRETRAIN} {OWN_MODEL} model.args.layers=1 model.args.dropout=0.1 optim.code=torch.optim:AdamW", ONE_RANK, 5
    ),
    "branch": _training(f"{BRANCH} optim.lr=0.002 checkpoint.keep_every=8", ONE_RANK, 3),
    "branch-fsdp": _training(f"{BRANCH} train.batch=6 train.parallel=fsdp --ranks 2", TWO_RANKS, 2),
    "tokenize": Workload(f"{TOKENIZE} inputs/text.jsonl", Tokens(), ("command",), 4),
    "tokenize-chats": Workload(f"{TOKENIZE} inputs/chats.jsonl", Tokens(), ("command",), 3),
    "lens": Workload(FIT, Lens(), ("command",), 4),
    "lens-shards": Workload(f"{FIT} --ranks 2", Lens(has_shards=True), ("command", "task", "work"), 4),
    "slurm-pretrain": _training(
        f"{PRETRAIN} {MODEL} --ranks 2 --site inputs/site.toml",
        (*ON_SLURM, "launcher-0", "launcher-1", "rank-0", "rank-1"),
        2,
    ),
    "slurm-tokenize": Workload(
        f"{TOKENIZE} inputs/text.jsonl --site inputs/site.toml", Tokens(), (*ON_SLURM, "task", "work"), 1
    ),
    "slurm-lens": Workload(f"{FIT} --site inputs/site.toml", Lens(), (*ON_SLURM, "task", "work"), 1),
}


def make_inputs(inputs: Path, rankwise: Callable[[str], None]) -> None:
    """Write all inputs. `rankwise` runs a command in the folder that holds `inputs`."""
    inputs.mkdir()
    (inputs / "site.toml").write_text(SITE)
    write_corpus(inputs / "text.jsonl", documents=180)
    choose = random.Random(0)
    texts = [" ".join(choose.choices(WORDS, k=choose.randint(2, 5))) for _ in range(1000)]
    chats = [[user(question), assistant(answer)] for question, answer in zip(texts[::2], texts[1::2], strict=True)]
    write_records(inputs / "chats.jsonl", chats)
    (inputs / "tokenizer").mkdir()
    make_tokenizer(inputs / "tokenizer")
    rankwise(f"{TOKENIZE} inputs/text.jsonl --out inputs/tokens")
    rankwise(f"{TOKENIZE} inputs/chats.jsonl --out inputs/chats")
    rankwise("new model inputs/model.py")
    rankwise(f"{PRETRAIN} {MODEL} data.seq_len=64 train.steps=8 --out inputs/base")
