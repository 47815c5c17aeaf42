"""Whether the tasks that a script starts fit the GPUs that it asks for and the launcher that it uses."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from rankwise.doctor.causes import verdict
from rankwise.errors import ignore
from rankwise.verdict import CauseId, Verdict

SRUN_SHORT = {"N": "nodes", "n": "ntasks", "G": "gpus"}
SRUN = re.compile(r"\bsrun\b(.*?)(?=\S*\b(?:torchrun|python|accelerate|deepspeed|bash|singularity|apptainer)|$)")
TASKS = {"ntasks", "ntasks-per-node", "tasks-per-node"}
LAUNCHER = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)|\baccelerate launch\b|(^|\s)deepspeed\s")
PROGRAM = re.compile(r"\bpython[\d.]*\s(?!-c|-m pip|--version|-V)")
ELSEWHERE = re.compile(r"\b(ssh|pdsh|mpirun|mpiexec)\b")
ONE_TASK_A_GPU = re.compile(r"(?i)lightning|\bddp\b|SLURM_PROCID|SLURM_LOCALID")
SPAWNS = re.compile(r"mp\.spawn|multiprocessing\.spawn|start_processes|nn\.DataParallel|device_map")
SHOWN = ("nodes", "ntasks", "ntasks-per-node", "tasks-per-node", "gres", "gpus", "gpus-per-node", "gpus-per-task")


@dataclass(frozen=True)
class _Layout:
    nodes: int
    tasks: int | None  # on each node; None if they do not divide evenly
    gpus: int | None


def flags(words: list[str], short: dict[str, str]) -> dict[str, str]:
    """`--a=1`, `--a 1`, `-N2` and `-N 2`, by their long names."""
    found = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        value = "" if following.startswith("-") else following
        if word.startswith("--"):
            name, equals, given = word[2:].partition("=")
            found[name] = given if equals else value
        elif word.startswith("-") and word[1:2] in short:
            found[short[word[1]]] = word[2:].lstrip("=") or value
    return found


def check(options: dict[str, tuple[str, str]], lines: list[tuple[int, str]], folders: list[Path]) -> Verdict | None:
    asked = {name: value for name, (value, _) in options.items()}
    commands = _commands(lines, _layout(asked))
    if not options or any(ELSEWHERE.search(line) for _, line in commands):
        return None
    launches = [(number, line) for number, line in commands if LAUNCHER.search(line)]
    programs = [(number, line) for number, line in commands if PROGRAM.search(line)]
    steps = [line for _, line in commands if SRUN.search(line) and not re.search(r"hostname|nvidia-smi|mkdir", line)]
    # srun may start them through a function, a variable or a quoted script.
    indirect = [line for line in steps if not (LAUNCHER.search(line) or PROGRAM.search(line))]
    for number, line in launches or [pair for pair in programs if pair[1] in steps] or programs[-1:]:
        step = line if line in steps else next(reversed(indirect), "")
        own = flags(_split(SRUN.findall(step)[0]), SRUN_SHORT) if step else {}
        narrowed = bool(set(own) & set(SHOWN))
        layout = _layout(
            {name: value for name, value in asked.items() if not (set(own) & TASKS and name in TASKS)} | own
        )
        # Commands side by side, and steps that take a part of the job, share its GPUs as only their author knows.
        if not layout or (line.endswith("&") and (narrowed or not step)) or (narrowed and not launches):
            continue
        cause, summary = CauseId.TASK_COUNT_MISMATCH, None
        if launches:
            summary = _launcher_fault(line, layout, bool(step), alone=len(launches) == 1 and not narrowed)
        elif "rankwise" not in line:
            context = " ".join(text for _, text in lines) + _source(line, folders)
            cause, summary = _program_fault(line, layout, bool(step), context)
        if summary and not runs_our_driver(line):  # whose driver runs srun itself
            evidence = [*(options[name][1] for name in SHOWN if name in options), f"line {number}: {line[:300]}"]
            suspects = [CauseId.TASK_COUNT_MISMATCH] * (cause == CauseId.UNKNOWN)
            return verdict(cause, summary=summary, evidence=dict.fromkeys(evidence), suspects=suspects)
    return None


def _launcher_fault(line: str, layout: _Layout, srun: bool, *, alone: bool) -> str | None:
    nodes = _argument(line, "nnodes|num[-_]machines|num[-_]nodes")
    each = _argument(line, "nproc[-_]per[-_]node")
    if srun and (layout.tasks or 1) > 1 and each != 1 and "--no_ssh" not in line:
        return f"srun starts {layout.tasks} launchers on each node, and each of them starts its own ranks."
    if not srun and "deepspeed " not in line and max(layout.nodes, nodes or 1) > 1:
        return "Without srun the launcher runs on the first node only."
    if nodes is not None and nodes != layout.nodes:
        return f"The launcher expects {nodes} nodes, and the job has {layout.nodes}."
    if each and layout.gpus and (each > layout.gpus or (alone and each * (layout.tasks or 1) < layout.gpus)):
        return f"The launcher starts {each} ranks on a node with {layout.gpus} GPUs."
    return None


def _program_fault(line: str, layout: _Layout, srun: bool, context: str) -> tuple[CauseId, str | None]:
    devices, nodes = _argument(line, "devices"), _argument(line, "num[-_]nodes")
    tasks, gpus, summary = layout.tasks, layout.gpus, None
    if not srun:
        if (gpus or 0) * layout.nodes > 1 and (tasks or 1) * layout.nodes > 1 and not SPAWNS.search(context):
            summary = f"Without srun only one of the {(tasks or 1) * layout.nodes} tasks is started."
    elif nodes is not None and nodes != layout.nodes:
        summary = f"The program expects {nodes} nodes, and the job has {layout.nodes}."
    elif devices and tasks and devices != tasks:
        summary = f"The program expects {devices} tasks on each node, one for each device, and srun starts {tasks}."
    elif devices and gpus and devices > gpus:
        summary = f"The program expects {devices} devices on a node that has {gpus}."
    elif tasks and gpus and tasks != gpus and not SPAWNS.search(context):
        summary = f"srun starts {tasks} task{'s' * (tasks > 1)} on a node with {gpus} GPU{'s' * (gpus > 1)}."
        if tasks == 1 and not ONE_TASK_A_GPU.search(context):
            return CauseId.UNKNOWN, f"{summary} That is right only if the program starts its own processes."
    return CauseId.TASK_COUNT_MISMATCH, summary


def _layout(options: dict[str, str]) -> _Layout | None:
    """None if a count is a range, or is left to the shell."""
    counts = {}
    gres = re.search(r"\bgpu(?::[\w.-]*[A-Za-z][\w.-]*)?(?::(\w+))?(?:,|$)", options.get("gres", ""))
    for name, value in (options | ({"gpus-per-node": gres[1] or "1"} if gres else {})).items():
        if name in (*SHOWN, "ntasks-per-gpu") and name != "gres":
            if not re.fullmatch(r"[0-9]{1,6}", count := value.rpartition(":")[2]):
                return None
            counts[name.replace("ntasks-per-node", "tasks-per-node")] = int(count)
    total, tasks = counts.get("ntasks"), counts.get("tasks-per-node")
    if "nodes" not in counts and not tasks and (total or 1) > (16 if "gpus-per-node" in counts else 1):
        return None  # Slurm chooses the number of nodes
    nodes = counts.get("nodes") or (-(-total // tasks) if total and tasks else 1)
    gpus = counts.get("gpus-per-node") or counts.get("gpus", 0) // nodes
    if total:
        tasks = None if total % nodes else total // nodes
    elif not tasks:
        tasks = gpus * counts.get("ntasks-per-gpu", 0) or gpus // (counts.get("gpus-per-task") or gpus + 1) or 1
    return _Layout(nodes, tasks, gpus or (tasks or 0) * counts.get("gpus-per-task", 0) or None)


def _commands(lines: list[tuple[int, str]], layout: _Layout | None) -> list[tuple[int, str]]:
    """Whole commands, with the variables that have a plain value filled in."""
    known: dict[str, str] = {}
    if layout:
        known = dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(layout.nodes))
        known |= dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), str(layout.gpus)) if layout.gpus else {}
    commands, held, first = [], "", 0
    for number, line in lines:
        if line.lstrip().startswith("#"):
            continue
        first, held = first if held else number, f"{held} {line.strip()}".strip()
        if held.endswith("\\"):
            held = held[:-1].rstrip() or " "
            continue
        held = re.sub(r"\s#.*", "", held)
        text = re.sub(r"\$\{?(\w+)\}?", lambda name: known.get(name[1], name[0]), held[:5000])[:5000]
        if assigned := re.fullmatch(r"(?:export +)?(\w+)=(\S*|\".*\"|'.*')", text):
            known[assigned[1]] = assigned[2].strip("\"'")
        elif not re.match(r"(echo|printf|which|pip|module)\b", text):
            commands.append((first, text))
        held = ""
    return commands


def _argument(line: str, names: str) -> int | None:
    found = re.search(rf"[\s.-](?:{names})[= ]+['\"]?([0-9]{{1,6}})['\"]?(?:\s|$)", line)
    return int(found[1]) if found else None


def _source(line: str, folders: list[Path]) -> str:
    """The program's text, if it lies at hand, shows whether it starts its own processes."""
    for name in re.findall(r"[\w./-]+\.py\b", line)[:1]:
        for folder in folders:
            with ignore(OSError):
                if (folder / name).is_file():
                    with (folder / name).open(errors="replace") as file:
                        return file.read(2**20)
    return ""


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def runs_our_driver(line: str) -> bool:
    """Tell whether a line of a script starts rankwise's Slurm driver, by its name today or in version 0.1.0."""
    return "rankwise _job driver" in line or "rankwise.cluster.driver" in line
