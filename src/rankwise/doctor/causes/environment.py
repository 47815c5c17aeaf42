"""The causes in which the job lacks a module, a package, a program or a file."""

from rankwise.doctor.causes.row import NO_COMMAND, PEERS, SHELL, Case, Cause, Effect, IfLogHas, Recovery, Trait
from rankwise.verdict import CauseId

ACTIVATE = "Load the modules and activate the environment inside the job script, before the program starts."
START_FOLDER = "A job starts in the folder where you ran sbatch, and not in the folder of its script."
MODULE_FIX = (
    "`module spider NAME` or `module avail` shows the versions that exist, and what to load before them. Make "
    "`#!/bin/bash -l` the script's first line, so that the job finds the same modules as your login shell."
)
NOT_THERE = r"(?:No such file or directory|Aucun fichier ou dossier|Datei oder Verzeichnis nicht gefunden)"
# Without one of these programs, the job has done none of its work.
MAIN_PROGRAM = (
    r"(?P<name>(\S{0,200}/)?(python[\d.]*|torchrun|accelerate|deepspeed|srun|mpirun|mpiexec|uv|poetry|pixi|jupyter"
    r"|apptainer|singularity|rankwise|lm.eval|[\w-]{1,30}-(cli|train)))"
)
PATH = r"(?P<path>[^'\"\s]{1,300}?)"
QUOTED_PATH = r"b?['\"\u2018](?P<path>[^'\"\u2019]{0,300})['\"\u2019]"
ANY_PATH = r"['\"]?(?P<path>[^'\"\s]{0,200}[/.][^'\"\s]{0,200}\w)['\"]?"  # in a program's own words
IS_ABSENT = r"((does |is |was )?not (exists?|found)|doesn't exist)"
IN_WRONG_ENVIRONMENT = (CauseId.ENVIRONMENT,)

ENVIRONMENT_CASES = (
    Case(
        patterns=(
            r"(The following module\(s\) are unknown|exist but cannot be loaded as requested): \"?(?P<name>[^\s\",]+)",
            r"Unable to locate a modulefile for '?(?P<name>[^\s']+)",
            r"Cannot load module \"(?P<name>[^\s\"]+)",
            r"ERROR:(\d+:)? (Module )?'?(?P<name>[^\s']+)'? (cannot be loaded due to|depends on one of the module)",
        ),
        summary="`module load {name}` failed.",
        fix=MODULE_FIX,
        explains=IN_WRONG_ENVIRONMENT,
    ),
    Case(
        patterns=(
            r"Lmod has detected the following error|^ERROR: (Module cannot be loaded|Load of requirement)",
            r"^ERROR: (Conflicting \S+ is loaded|Requirement \S+ is not loaded)",
        ),
        summary="A `module` command failed.",
        fix=MODULE_FIX,
        explains=IN_WRONG_ENVIRONMENT,
    ),
    Case(
        patterns=(r"^\S+: \d+: source: not found",),
        summary="sh ran the script, and sh has no `source` command.",
        fix="Make `#!/bin/bash -l` the script's first line.",
        explains=IN_WRONG_ENVIRONMENT,
    ),
    Case(
        patterns=(rf"(^|: )(module|ml) ?: {NO_COMMAND}", r"command not found: module"),
        summary="The job's shell has no `module` command.",
        fix="Make `#!/bin/bash -l` the script's first line. A login shell sets up the `module` command.",
        explains=IN_WRONG_ENVIRONMENT,
    ),
    Case(
        patterns=(
            r"shell has not been properly configured to use '(conda|mamba)|Run '(conda|mamba) init' before",
            r"libmamba Shell not initialized|is running as a subprocess and can't modify the parent shell",
            r"conda: error: argument COMMAND: invalid choice: 'activate'",
            rf"(^|: )(conda|mamba|micromamba) ?: {NO_COMMAND}",
            rf"^{SHELL}(activate|\S*/(conda|mamba)\.sh|\S*/bin/conda): {NOT_THERE}",
        ),
        summary="`conda activate` failed, because conda is not set up in the job's shell.",
        fix="Put `source BASE/etc/profile.d/conda.sh` before `conda activate` in the job script. `conda info --base` "
        "on the login node shows BASE. `conda init` does not help in a job.",
        explains=IN_WRONG_ENVIRONMENT,
    ),
    Case(
        patterns=(
            r"(Could not find conda environment|Not a conda environment|prefix does not exist at): '?(?P<name>[^\s']+)",
        ),
        summary="conda has no environment {name}.",
        fix="`conda env list` shows the names. If the job loads another conda than your login shell, give the "
        "environment's absolute path.",
        explains=IN_WRONG_ENVIRONMENT,
    ),
    Case(
        patterns=(r"^(Conda\w*Error|PackagesNotFoundError|(LibMamba)?UnsatisfiableError|ResolvePackageNotFound):",),
        fix="Create the conda environment on the login node, and only activate it in the job.",
        explains=IN_WRONG_ENVIRONMENT,
    ),
    Case(
        patterns=(rf"^{SHELL}(source: |\.: )?(?P<path>\S{{0,300}}/activate(\.\w+)?): {NOT_THERE}",),
        summary="The job could not activate its environment, because {path} does not exist.",
        fix=f"Give the absolute path of the environment. {START_FOLDER}",
        explains=IN_WRONG_ENVIRONMENT,
    ),
    Case(
        patterns=(
            r"^(\S*Error|\S*python[\d.]*): (Error while finding .{1,200}Error: )?No module named '?(?P<name>[\w.]+)",
            r"Error: No package metadata was found for (?P<name>[\w.-]+)",
            r"DistributionNotFound: The '(?P<name>[\w.-]+)",
        ),
        summary="Python cannot import {name}.",
        fix=f"{ACTIVATE} If its package is not in that environment, install it on the login node with `python -m pip "
        "install`. If it is your own code, start the job in the folder above it, or add that folder to PYTHONPATH.",
        effect=Effect.FATAL,
    ),
    Case(
        patterns=(r"cannot import name '(?P<name>\w+)' from '(?P<package>\w+)[\w.]*' \(\S*(-packages/|/lib/python)",),
        summary="The installed version of {package} has no {name}. The code was written for another version.",
        fix="`python -m pip show {package}` shows the installed version. Install the one that the code needs, on the "
        "login node.",
    ),
    Case(
        patterns=(r"(?P<name>lib[\w+.-]{1,99}\.so[\d.]*): cannot open shared object file(?!: (Stale|Input))",),
        summary="The job cannot find the library {name}.",
        fix="Load the module that provides it (`module spider` finds modules), as you did when you installed the "
        "package. Or install a build of the package for the CUDA version that torch uses.",
    ),
    Case(
        patterns=(
            r"CUDA_HOME (environment variable is not set|does not exist)|Ninja is required to load",
            r"Failed to find C compiler|InvalidCxxCompiler|No such file or directory: '\S*/nvcc'",
            r"fatal error: (Python|cuda\w*)\.h: No such file",
        ),
        summary="A package tried to compile code, but the job lacks a compiler or one of its files.",
        fix="Load the CUDA and GCC modules in the job script, and install ninja. `module spider cuda` lists the "
        "versions.",
    ),
    Case(
        patterns=(
            r"^(ImportError|ModuleNotFoundError): .{0,300}(pip install|conda install|(?i:not installed"
            r"|please install))",
            r"requires the \S+ library but it was not found in your environment",
            r"^ImportError: .{0,300}(requires|is required|not found in your environment|Missing optional dependency)",
            r"Error: .{0,200}(Please|please|need to|make sure you) (install|have \S+ installed|upgrade)",
            r"but Transformers does not recognize this architecture|require users to upgrade torch to at least",
            r"^ERROR: (No matching distribution found|Could not find a version that satisfies)",
        ),
        fix=f"Install what the message asks for on the login node, with `python -m pip install`. {ACTIVATE}",
    ),
    Case(
        patterns=(
            rf"(^|: ){MAIN_PROGRAM} ?: {NO_COMMAND}",
            rf"^({SHELL}|\S*env: )(exec: )?['\u2018]?{MAIN_PROGRAM}['\u2019]?: {NOT_THERE}",
            r"execve\(\): (?!\S+\.(py|sh):)(?P<name>\S{1,300}): No such file",
            r"(?P<name>[^\s:(]{1,300}): bad interpreter: No such file",
            r"execve\(\): bad interpreter\((?P<name>[^\s)]{1,300})",
            r"\"(?P<name>[^\s\"]{1,300})\": executable file not found in",
        ),
        summary="The job cannot find the program {name}.",
        fix=f"{ACTIVATE} Then check that `which {{name}}` finds it.",
        effect=Effect.FATAL,
    ),
    Case(
        patterns=(rf"^{SHELL}(?P<name>[\w.+-]{{1,99}}) ?: {NO_COMMAND}", r"command not found: (?P<name>\S{1,99})"),
        summary="The job's shell cannot find the command {name}.",
        fix=f"Check its spelling. {ACTIVATE} If {{name}} belongs to the command above it, restore the backslash there.",
    ),
)

MISSING_FILE_CASES = (
    Case(
        patterns=(
            rf"can't open file {QUOTED_PATH}: \[Errno 2\]",
            rf"execve\(\): {PATH}: No such file",
            rf"^{SHELL}(?P<path>[^\s:]{{1,300}}\.py): {NOT_THERE}",
            rf"^\S*sh: (?P<path>[^\s:]{{1,300}}\.sh): {NOT_THERE}",
            rf"sbatch: error: Unable to open file {PATH}$",
            rf"could not open image {PATH}: .*no such file",
        ),
        summary="The job could not start {path}, because that file does not exist.",
        effect=Effect.FATAL,
    ),
    Case(
        patterns=(
            rf"\bcd: {PATH} ?: {NOT_THERE}",
            rf"cd: can't cd to {PATH}$",
            rf"couldn't chdir to `{PATH}': No such",
        ),
        summary="The job could not enter the folder {path}, because it does not exist.",
        explains=(CauseId.MISSING_FILE, CauseId.ENVIRONMENT),
    ),
    Case(
        patterns=(
            r"Repo id must .{0,300}: '(?P<path>[^']{0,300})'",
            r"Incorrect path_or_model_id: '(?P<path>[^']{0,300})'",
            r"Can't load (the configuration of|tokenizer for|the model for) '(?P<path>[./][^']{0,300})'",
        ),
        summary="The folder '{path}' does not exist or holds no model, so transformers took it for a name on the Hub.",
    ),
    Case(
        patterns=(r"Error: \[Errno 2\] No such file or directory: '(?P<path>/[^']{1,300})'",),
        summary="'{path}' does not exist.",
        fix="Check each part of the path with `ls`. If an earlier command or job should write this file, check that "
        "it succeeded.",
    ),
    Case(
        patterns=(
            rf"(No such file or directory|Unable to find|unable to open file: name ="
            rf"|Couldn't find file at):? {QUOTED_PATH}",
            rf"(NotFoundError:|^\(\d+\) (Not found|NOT_FOUND):)( .{{0,200}})? {PATH}; No such file",  # TensorFlow
            rf"(?i)^\W*(\w*error|fatal)\b.{{0,120}}\b(file|path|folder|directory):? {ANY_PATH} {IS_ABSENT}",
            rf"(?i)^\W*(\w*error|fatal)\b.{{0,120}}\b(file|path|folder|directory) {IS_ABSENT}( at)?:? {ANY_PATH}$",
        ),
        summary="'{path}' does not exist.",
    ),
    Case(
        patterns=(
            rf"^(cp|mv|cat|tar|unzip|rsync|ln|chmod): .{{0,40}}?{QUOTED_PATH}:? .{{0,20}}{NOT_THERE}",
            rf"^({SHELL}|(cat|tar): ){PATH} ?: (Cannot open: )?{NOT_THERE}",
        ),
        summary="A command of the job script failed, because {path} does not exist.",
    ),
    Case(
        patterns=(r"Cannot find primary config '|Primary config (directory|module '\S+') not found",),
        summary="Hydra cannot find the program's config file.",
        fix="Check --config-name and --config-path. A relative config path starts at the program's file.",
        effect=Effect.FATAL,
    ),
)

ROWS = {
    CauseId.ENVIRONMENT: Cause(
        summary="The job's environment lacks something that the job needs, or has a wrong version of it.",
        fix=f"{ACTIVATE} Install what is missing on the login node, with `python -m pip install`.",
        remarks=(PEERS,),
        check="Print `which python` in the job, to see which environment it uses.",
        cases=ENVIRONMENT_CASES,
        recovery=Recovery.STOP,
        traits=Trait.SURVIVABLE | Trait.STARTUP_ONLY,
    ),
    CauseId.MISSING_FILE: Cause(
        summary="A file or a folder that the job needs does not exist.",
        fix=f"Check the path. {START_FOLDER} So use an absolute path, or `cd` first.",
        hints=(
            IfLogHas(
                r"No such file or directory: '/(tmp|local|scratch-local)/",
                "Each node has its own disk for such a path, so files from the login node are not there.",
            ),
            IfLogHas(
                r"(open\(.*['\"][wa]b?['\"]|\.save\w*\(|to_csv\().*\n(.*\n){0,30}.*(No such file|Parent directory)",
                "If the program writes this file, create its folder first.",
            ),
        ),
        remarks=(PEERS,),
        check="Print `pwd` in the job, to see where its relative paths start.",
        patterns=(
            r"^(\w+\.)*(FileNotFound|NotADirectory)Error\b|^(OS|IO)Error: .{0,300}(No such file|not found)",
            r"Error: Parent directory \S+ does not exist|Cannot save file into a non-existent directory",
            r"does not appear to have a file named|Error no file named \S+.* found in directory",
            r"(?i)Error: (\w+ ){0,4}(file|path|folder|directory|checkpoint):? .{0,200}(does not|doesn't) exist",
            r"errors_impl\.NotFoundError: .*No such file",
            r"Can't find 'adapter_config\.json' at",
        ),
        cases=MISSING_FILE_CASES,
        recovery=Recovery.STOP,
        traits=Trait.SURVIVABLE | Trait.GENERAL,
    ),
}
