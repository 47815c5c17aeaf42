"""Trying a user's loss on targets that are not trained, as most of a chat's are. Plain text has none."""

import math
from typing import Any

from torch import Tensor, nn

from rankwise.data.batches import PADDING
from rankwise.model.custom.build import seed_generators
from rankwise.model.user_loss import ModelWithUserLoss
from rankwise.train.trial import places
from rankwise.train.trial.building import Subject
from rankwise.train.trial.calling import summarise
from rankwise.train.trial.stepping import ROWS

ADVICE = "In a chat, a target that is not trained is -100. Take the mean over the others, as F.cross_entropy does."
TOLERANCE = 1e-5
MIN_LOSS = 1e-3  # a smaller one may be only rounding


class UntrainedTargets:
    """Trains only the first quarter of each row. A causal model's logits there do not depend on the rest."""

    def __init__(self, subject: Subject, model: ModelWithUserLoss, function: Any) -> None:
        self._subject = subject
        self._model = model
        self._place = places.of_definition(function)
        ids = subject.draw_ids(ROWS, subject.length + 1, seed=0)
        self._inputs = ids[:, :-1]
        self._all_targets = ids[:, 1:]
        self._trained = math.ceil(subject.length / 4)
        self._targets = self._all_targets.clone()
        self._targets[:, self._trained :] = PADDING
        self._other_shape: str | None = None

    def find_failure(self) -> str | None:
        """Describe why the loss cannot be computed, or return None if it can."""
        try:
            with self._model.model.for_user_loss().register_forward_pre_hook(self._note_other_shape):
                loss = self._compute(self._inputs, self._targets)
        except Exception as error:  # the user's code may raise anything
            return places.describe(places.of_error(error), summarise(error), ADVICE)
        if self._other_shape:
            return self._other_shape
        if self._subject.shared is None and not math.isfinite(loss):  # stand-in weights may overflow
            return places.describe(self._place, f"The loss is {loss} if some targets are not trained.", ADVICE)
        return None

    def find_doubt(self, *, is_causal: bool) -> str | None:
        """Describe how the untrained targets count in the loss, or return None if they do not."""
        loss = self._compute(self._inputs, self._targets)
        complete = abs(self._compute(self._inputs, self._all_targets))
        if complete > MIN_LOSS and abs(loss) < complete / 2:
            return places.describe(self._place, "The loss shrinks if fewer targets are trained.", ADVICE)
        if is_causal and self._depends_on_untrained_tokens(loss):
            return places.describe(self._place, "The loss also counts the tokens that are not trained.", ADVICE)
        return None

    def _note_other_shape(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        """Note a call that the packing of chats would not fit. A user's own class gets no packing."""
        if not self._subject.config.model.code and arguments and arguments[0].shape != self._inputs.shape:
            problem = "The loss gives the model another shape than that of `inputs`, for which the chats are packed."
            fix = "Call the model with all of `inputs`, and cut its result instead."
            self._other_shape = places.describe(places.of_caller(), problem, fix)

    def _depends_on_untrained_tokens(self, loss: float) -> bool:
        others = self._subject.draw_ids(ROWS, self._subject.length, seed=1)
        others[:, : self._trained] = self._inputs[:, : self._trained]
        changed = self._compute(others, self._targets)
        repeated = self._compute(self._inputs, self._targets)  # a model with state gives another loss each time
        return math.isclose(loss, repeated, rel_tol=TOLERANCE) and abs(changed - loss) > TOLERANCE * max(1, abs(loss))

    def _compute(self, inputs: Tensor, targets: Tensor) -> float:
        seed_generators(0, 0)
        return self._model.call_function(inputs, targets)["loss"].item()
