"""The public Python interface: one function for each command. Every other module is private and may change.

Bad input raises `UserError`, and work that fails on the way raises `JobFailed`. Notices go to the "rankwise" logger,
and a training job writes its progress to stderr.
Later versions add keyword arguments, fields of results and causes of failure, and remove or change none.
Each function imports what it needs when called, so that the command line starts at once.
"""

from rankwise.api import lens
from rankwise.api._data import Inspected, Tokenized, inspect, submit_tokenizing, tokenize, wait_for_tokens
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
    "Evaluated",
    "Inspected",
    "JobFailed",
    "Plan",
    "Queueing",
    "Ranking",
    "Scale",
    "Score",
    "Status",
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
