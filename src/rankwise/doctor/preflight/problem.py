"""A mistake that was found before the job ran."""

from dataclasses import dataclass

from rankwise.verdict import CauseId, Verdict


@dataclass(frozen=True)
class Problem:
    cause: CauseId
    summary: str
    fix: str
    is_certain: bool = True  # otherwise the job may be fine, and the user is only warned
    place: str = ""  # the script's line, with its number

    def to_verdict(self) -> Verdict:
        """Return the verdict, in which an uncertain cause is only a suspect."""
        if self.is_certain:
            return Verdict(self.cause, self.summary, self.fix, evidence=[self.place])
        return Verdict(CauseId.UNKNOWN, self.summary, self.fix, evidence=[self.place], suspects=[self.cause])
