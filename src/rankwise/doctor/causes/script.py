"""The causes that lie in the job script, or in a command line that it holds."""

from rankwise.doctor.causes.row import Cause, Recovery, Trait
from rankwise.verdict import CauseId

ROWS = {
    CauseId.CRLF_SCRIPT: Cause(
        summary="The script has Windows line endings.",
        fix=r"Run sed -i 's/\r$//' on the script, and set your editor or git to keep Unix line endings.",
        symptoms="'No such file' and 'command not found' refer to names that end in an invisible carriage return.",
        patterns=(
            r"contains DOS line breaks",
            r"\$'.*\\r'",
            r"(\^M|\\r)['\u2019]?: (bad interpreter|command not found|not found|No such file|invalid option)",
            r"No such file or directory: '.*\\r'|can't open file '.*(\\r|\^M)'",
        ),
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK,
    ),
    CauseId.SBATCH_DIRECTIVE_IGNORED: Cause(
        summary="sbatch ignores or misreads one of the script's #SBATCH lines.",
        fix="Move every #SBATCH line above the first command. If a value needs a variable, give it on sbatch's "
        "command line instead.",
        symptoms="The ignored line can cause a default time or memory limit, a missing GPU, or an account error.",
        patterns=(r"Invalid directive found in batch script",),
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK,
    ),
    CauseId.MISSING_LOG_DIR: Cause(
        summary="Slurm cannot open the job's log file, so the job ends before it runs any command.",
        fix="Create the log's folder before you run sbatch, and make sure that you can write to it. A mkdir inside "
        "the script runs too late. Slurm 23.02 and later create the folder if they have permission.",
        symptoms="There is no log to read. Signal 53 is only Slurm's code for a job that could not start.",
        patterns=(
            r"RaisedSignal:53|(FAILED|CANCELLED)\b.*[ |]0:53\b|ExitCode ?[=:] ?0:53\b",
            r"(Could not|Unable to) open std(out|err) file",
        ),
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK,
    ),
    CauseId.NSYS_PERMISSION: Cause(
        summary="Nsight Systems has no permission to read the GPU's performance counters, so it did not start the "
        "program.",
        fix="Profile without --gpu-metrics-devices, or ask the admins to set NVreg_RestrictProfilingToAdminUsers=0.",
        symptoms="The usage text suggests a mistyped option, but the option is correct.",
        patterns=(
            r"ERR_NVGPUCTRPERM|Insufficient privilege\b",
            r"not have permission to access NVIDIA GPU Performance Counters",
        ),
        recovery=Recovery.STOP,
    ),
    CauseId.NSYS_BUSY: Cause(
        summary="Another profiler is using the GPU's performance counters, so Nsight Systems did not start the "
        "program.",
        fix="Make each rank collect metrics only from its own GPU (--gpu-metrics-devices=$SLURM_LOCALID), and ask "
        "for DCGM to be paused (dcgmi profile --pause).",
        symptoms="The usage text suggests a mistyped option, but the option is correct. The ranks that started wait "
        "for those that did not.",
        patterns=(r"[Aa]lready under profiling",),
        recovery=Recovery.STOP,
    ),
    CauseId.SCRIPT_ERROR: Cause(
        summary="The shell could not understand a line of the job script.",
        fix="Correct that line. `bash -n SCRIPT` checks the syntax without running anything. A command that "
        "continues on the next line must end in a backslash, with no space or comment after it.",
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK,
    ),
    CauseId.BAD_ARGUMENTS: Cause(
        summary="The program refused its command line.",
        fix="Correct the option in the job script. Run the program with --help on the login node to see its options.",
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK,
    ),
}
