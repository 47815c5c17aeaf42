"""The verdicts for failures that rankwise's own code foresees. None of them is an exception of the user's program."""

import errno

from rankwise.core.files import explain
from rankwise.doctor.causes import CAUSES
from rankwise.errors import JobFailed, UserError
from rankwise.verdict import CauseId, Verdict

FILE_CAUSES = {
    errno.ENOSPC: CauseId.DISK_FULL,
    errno.EDQUOT: CauseId.DISK_FULL,
    errno.EFBIG: CauseId.DISK_FULL,
    errno.ESTALE: CauseId.FILE_SYSTEM_ERROR,
    errno.EBUSY: CauseId.FILE_SYSTEM_ERROR,
    errno.EIO: CauseId.FILE_SYSTEM_ERROR,
    errno.EROFS: CauseId.FILE_SYSTEM_ERROR,
    errno.EMFILE: CauseId.TOO_MANY_OPEN_FILES,
    errno.ENOMEM: CauseId.HOST_OOM,
    errno.EACCES: CauseId.BAD_INPUT,
    errno.EPERM: CauseId.BAD_INPUT,
}
FILE_FIXES = {
    CauseId.TOO_MANY_OPEN_FILES: "Raise `ulimit -n`.",
    CauseId.HOST_OOM: "Give the job more memory.",
    CauseId.BAD_INPUT: "Check the permissions of this path.",
}


def diagnose_own_error(error: UserError | JobFailed, fix: str = CAUSES[CauseId.BAD_INPUT].fix) -> Verdict:
    """Return the verdict for one of our own errors. Its message says what to correct, so `fix` says how to go on."""
    if isinstance(error, JobFailed):
        return error.verdict or Verdict(CauseId.BAD_INPUT, str(error), fix)
    return Verdict(error.cause or CauseId.BAD_INPUT, str(error), fix)


def diagnose_file_error(error: OSError, subject: str = "The job") -> Verdict:
    """Return the verdict for an error of the operating system. `subject` is what failed, as in "Rank 3"."""
    cause = FILE_CAUSES.get(error.errno or 0, CauseId.UNKNOWN)
    fix = FILE_FIXES.get(cause, "Check the disk and the quota.")
    return Verdict(cause, f"{subject} failed on {explain(error)}.", fix)
