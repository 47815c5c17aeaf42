"""The public Python interface, described in docs/python.md. Every other module is private and may change.

Bad input raises `UserError`. Work that has started and then fails raises `JobFailed`. Notices go to the "rankwise"
logger, and a training job writes its progress to stderr.

Later versions may add keyword arguments, fields of results and causes of failure. They do not remove or change any.
Each function imports what it needs only when it is called, so that the command line starts quickly.
"""

from rankwise.api import lens
from rankwise.api._data import (
    ChatCounts,
    Inspected,
    Stretch,
    Tokenized,
    inspect,
    submit_tokenizing,
    tokenize,
    wait_for_tokens,
)
from rankwise.api._jobs import (
    Trained,
    Watched,
    doctor,
    plan,
    ranking,
    report,
    status,
    stop,
    submit,
    submit_training,
    sweep,
    train,
    wait,
    watch,
)
from rankwise.api._models import evaluate, export, generate
from rankwise.api._settings import Queueing, Submitted, Watching
from rankwise.errors import JobFailed, UserError
from rankwise.jobs.states import Candidate, Ranking, Status, Trial
from rankwise.plan.results import Plan, Scale
from rankwise.store.scores import Evaluated, Score
from rankwise.verdict import Verdict

__all__ = [
    "Candidate",
    "ChatCounts",
    "Evaluated",
    "Inspected",
    "JobFailed",
    "Plan",
    "Queueing",
    "Ranking",
    "Scale",
    "Score",
    "Status",
    "Stretch",
    "Submitted",
    "Tokenized",
    "Trained",
    "Trial",
    "UserError",
    "Verdict",
    "Watched",
    "Watching",
    "doctor",
    "evaluate",
    "export",
    "generate",
    "inspect",
    "lens",
    "plan",
    "ranking",
    "report",
    "status",
    "stop",
    "submit",
    "submit_tokenizing",
    "submit_training",
    "sweep",
    "tokenize",
    "train",
    "wait",
    "wait_for_tokens",
    "watch",
]
