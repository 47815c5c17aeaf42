"""The causes that lie in the job script, or in a command line that it holds."""

from rankwise.doctor.causes.row import NO_COMMAND, PEERS, SHELL, Case, Cause, Effect, IfLogHas, Recovery, Trait
from rankwise.verdict import CauseId

USAGE_TEXT = IfLogHas(
    r"Illegal --gpu-metrics|(?i:usage: nsys)", "The usage text suggests a typo, but the option is correct."
)
BACKSLASH = (
    "A command continues on the next line only if its line ends in a backslash, with no space or comment after it."
)
# A word that can only be an option, such as --lr or Hydra's model.width=3.
OPTION = r"(?P<option>--?[A-Za-z][^\s:]{0,99}|[+~]*[A-Za-z_][\w/@-]*\.[\w./@-]*=[^\s:]{0,99}|[+~]+\w+=[^\s:]{0,99})"
# How argparse starts its error. A program may give itself any name, even a whole sentence.
REFUSED = r"^(?!(sbatch|srun|salloc|slurmstepd|conda)\b)[^:]{1,600}: error: "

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
        remarks=(USAGE_TEXT,),
        check="Run the job once without --gpu-metrics-devices.",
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
        remarks=(USAGE_TEXT, PEERS),
        patterns=(r"[Aa]lready under profiling",),
        recovery=Recovery.STOP,
    ),
    CauseId.SCRIPT_ERROR: Cause(
        summary="The shell could not understand a line of the job script.",
        fix="Correct that line. `bash -n SCRIPT` checks the syntax without running anything.",
        cases=(
            Case(
                patterns=(
                    rf"^({SHELL})? *{OPTION}: {NO_COMMAND}",
                    rf"^{SHELL} *{OPTION}: No such file or directory",
                    rf"command not found: {OPTION}",
                ),
                summary="The shell tried to run the option {option} as a command, so the program never got it. "
                "Any results are for the program's defaults.",
                fix=f"Restore the backslash at the end of the line above {{option}}. {BACKSLASH}",
                effect=Effect.LOST_OPTIONS,
                explains=(CauseId.BAD_ARGUMENTS, CauseId.MISSING_FILE),
            ),
            Case(
                patterns=(rf"^{SHELL}( +| *#\S*): {NO_COMMAND}",),
                summary="A line of the job script has a space or a comment after its backslash.",
                fix=f"Remove it. {BACKSLASH}",
                effect=Effect.LOST_OPTIONS,
                explains=(CauseId.BAD_ARGUMENTS, CauseId.MISSING_FILE),
            ),
            Case(
                patterns=(rf"^{SHELL}(?P<word>[!$]?(SBATCH|sBATCH)): {NO_COMMAND}",),
                summary="The shell tried to run {word} as a command, so sbatch did not read that line or those "
                "below it.",
                fix="Start each directive with exactly #SBATCH.",
            ),
            Case(
                patterns=(
                    r"^\S+: \d+: (?P<word>\[\[|declare|shopt): not found",
                    r"^\S+: \d+: (?P<word>Bad substitution)",
                ),
                summary="The job script needs bash ({word}), but sh ran it.",
                fix="Make `#!/bin/bash -l` the first line of the script.",
                explains=(CauseId.ENVIRONMENT,),
            ),
            Case(
                patterns=(
                    rf"^{SHELL}(?P<word>[\w./-]{{1,200}}\.(py|sh)): (Permission denied|{NO_COMMAND})",
                    r"execve\(\): (?P<word>\S{1,200}): (Permission denied|Exec format error)",
                    rf"^{SHELL}(?P<word>import): {NO_COMMAND}",
                ),
                summary="The job tried to run a file as a program, which failed at {word}.",
                fix="Put the interpreter before the file, as in `python train.py` or `bash run.sh`. If it stands on "
                "the line above, restore the backslash there.",
                effect=Effect.FATAL,
            ),
            Case(
                patterns=(r"execve\(\): \S*/slurm_script: No such file",),
                summary="The job script's first line names an interpreter that does not exist.",
                fix="Make `#!/bin/bash -l` the first line, and save the script with Unix line endings.",
            ),
            Case(
                patterns=(rf"^{SHELL}(?P<name>[\w@*\[\]]{{1,99}}): (unbound variable|parameter (null or )?not set)",),
                summary="The job script uses the variable {name}, which is not set.",
                fix="Set {name} before that line, or give it a default. Slurm sets some of its variables only if the "
                "job has the matching option.",
                effect=Effect.FATAL,
            ),
            Case(
                patterns=(
                    rf"^{SHELL}(syntax error( near unexpected|: unexpected end)|Syntax error: |unexpected EOF while)",
                    r"This does not look like a batch script",
                ),
                effect=Effect.FATAL,
            ),
            Case(
                patterns=(
                    rf"^{SHELL}.{{0,200}}(bad substitution|ambiguous redirect|not a valid identifier|syntax error)",
                    rf"^{SHELL}.{{0,200}}(operator expected|integer expression expected|too many arguments)",
                    rf"^{SHELL}([A-Z][A-Z_\d]+|=\S*): command not found",  # NAME = 3
                ),
                explains=(CauseId.BAD_ARGUMENTS,),
            ),
        ),
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK | Trait.SURVIVABLE,
    ),
    CauseId.BAD_ARGUMENTS: Cause(
        summary="The program refused its command line.",
        fix="Correct the option in the job script. Run the program with --help on the login node to see its options.",
        cases=(
            Case(
                patterns=(r"(unrecognized arguments|not used by the HfArgumentParser): .{0,200}--local.rank",),
                summary="The launcher passed --local-rank to a program that does not know this option.",
                fix="Start the program with torchrun, and read the local rank from the variable LOCAL_RANK. For "
                "deepspeed, add --no_local_rank.",
                effect=Effect.FATAL,
            ),
            Case(
                patterns=(rf"{REFUSED}unrecognized arguments:( *$| +\\| +#)",),
                summary="The program got an empty or stray argument.",
                fix=f"Look for a space after a backslash, and for an empty variable in quotes. {BACKSLASH}",
                effect=Effect.FATAL,
            ),
            Case(
                patterns=(
                    rf"{REFUSED}argument (?P<option>\S{{1,99}}): (expected (one|at least|\d)|invalid \w+ value: '')",
                    r"Option '(?P<option>-\S{1,99})' requires an argument",
                ),
                summary="The option {option} got no value.",
                fix="Give {option} a value. If the value is a shell variable, that variable is empty: check its "
                "spelling, and the arguments that you gave to sbatch.",
                effect=Effect.FATAL,
            ),
            Case(
                patterns=(
                    rf"({REFUSED}|^error: )(?P<reason>(unrecognized arg|the following arguments|argument "
                    rf"|ambiguous option"
                    r"|one of the arguments|no such option|too few arguments|[Vv]alidation failed|Parser key).{0,200})",
                    r"(?P<reason>Some (specified arguments|keys) are not used by the HfArgumentParser.{0,200})",
                    # click and typer
                    r"^(Error:|\u2502) (?P<reason>(No such (option|command)|Missing (option|argument)"
                    r"|Invalid value for '|Got unexpected extra argument)[^\u2502]{0,199}[^\s\u2502])",
                    # Fire and absl
                    r"ERROR: (?P<reason>(Could not consume arg|The function received no value"
                    r"|Missing required flags).{0,200})",
                    r"(FATAL Flags parsing error|UnrecognizedFlagError): (?P<reason>.{1,200})",
                    # torchrun
                    r"Error: (?P<reason>Unsupported nproc_per_node value.{0,99}|nnodes=\S* is not in \S+ format)",
                ),
                summary="The program refused its command line: {reason}.",
                effect=Effect.FATAL,
            ),
            Case(
                patterns=(
                    r"(^|Exception: )(?P<reason>Could not (override '|append to config|delete from config).{0,200})",
                    r"(?P<reason>(mismatched|extraneous) input '.{0,99}' expecting \S+"
                    r"|no viable alternative at input.{0,99})",
                    r"(?P<reason>LexerNoViableAltException.{0,99}|Error parsing override '.{0,99}"
                    r"|missing EQUAL at .{0,99})",
                    r"(?P<reason>Error merging override .{1,99}|Ambiguous value for argument .{1,99})",
                    r"(^|Exception: )(In '\S+': )?(?P<reason>Could not find '[\w.-]+/[\w./-]+')$",
                ),
                summary="Hydra refused the command line: {reason}.",
                fix="Correct that setting in the job script. A key that the config lacks needs a + before it. A value "
                "with a comma or an equals sign needs quotes that the shell keeps, as in \"key='a,b'\".",
                effect=Effect.FATAL,
            ),
        ),
        recovery=Recovery.STOP,
        traits=Trait.NO_RANK | Trait.SURVIVABLE,
    ),
}
