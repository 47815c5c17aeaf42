"""The public Python interface, described in docs/python.md. Every other module is private and may change.

Bad input raises `UserError`. Work that has started and then fails raises `JobFailed`. Notices go to the "rankwise"
logger, and a training job writes its progress to stderr.

Later versions may add keyword arguments, fields of results and causes of failure. They do not remove or change any.
Each function imports what it needs only when it is called, so that the command line starts quickly.
"""

from rankwise.api import lens
from rankwise.api._code import new
from rankwise.api._compare import compare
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
from rankwise.api._models import chat, evaluate, export, generate
from rankwise.api._settings import Queueing, Submitted, Watching
from rankwise.api._sites import check_site, init_site
from rankwise.errors import JobFailed, UserError
from rankwise.jobs.states import Status
from rankwise.plan.results import Plan, Scale
from rankwise.sitecheck.findings import SiteChecked, SiteFinding
from rankwise.store.scores import Evaluated, Score
from rankwise.sweep.results import Candidate, Ladder, LadderPoint, Ranking, Trial
from rankwise.verdict import Verdict

__all__ = [
    "Candidate",
    "ChatCounts",
    "Evaluated",
    "Inspected",
    "JobFailed",
    "Ladder",
    "LadderPoint",
    "Plan",
    "Queueing",
    "Ranking",
    "Scale",
    "Score",
    "SiteChecked",
    "SiteFinding",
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
    "chat",
    "check_site",
    "compare",
    "doctor",
    "evaluate",
    "export",
    "generate",
    "init_site",
    "inspect",
    "lens",
    "new",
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
