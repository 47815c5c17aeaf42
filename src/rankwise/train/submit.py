"""Queueing a training run on Slurm."""

from collections.abc import Sequence
from pathlib import Path

from rankwise.config import Config
from rankwise.core import files, hub, processes
from rankwise.core.console import plural
from rankwise.jobs.scripts import SubmitOptions, render_job, render_task
from rankwise.jobs.submit import JobSpec, SubmitResult, submit
from rankwise.jobs.submit_third_party import check_metrics_nodes
from rankwise.own_code.kept import list_specs
from rankwise.slurm import script
from rankwise.store.run import RunFolder
from rankwise.train import preflight
from rankwise.train.job import TrainRequest

SCORING_SECONDS = 4 * 3600  # Slurm finds a gap for a short job sooner


def submit_training(request: TrainRequest, options: SubmitOptions) -> SubmitResult:
    run = RunFolder(request.out)
    ranks = request.ranks
    if ranks is None:
        ranks = run.submitted_ranks() or _find_ranks_of_parent(request) or 1
    check_metrics_nodes(options, ranks)

    def check() -> JobSpec:
        validated = preflight.check(run, request, options.site.hardware(ranks))
        if validated is None:  # it has finished
            return JobSpec([render_run(run, run.manifest().config, ranks, options)], set_up=None)
        preflight.check_room([validated])
        validated.announce(plural(ranks, "rank"))

        def set_up() -> None:
            validated.write()
            write_scoring_script(run, options)

        return JobSpec([render_run(run, validated.manifest.config, ranks, options)], set_up, ranks)

    return submit(run, options, check)


def _find_ranks_of_parent(request: TrainRequest) -> int | None:
    if request.fork and request.fork.path.is_dir():
        return RunFolder(request.fork.path).submitted_ranks()
    return None


def render_run(run: RunFolder, config: Config, ranks: int, options: SubmitOptions) -> str:
    """Write the script of one run."""
    return render_training(str(run.path), [config], ranks, options, name=run.path.name, log=run.slurm_log("%j"))


def render_training(
    out: str,
    configs: Sequence[Config],
    ranks: int,
    options: SubmitOptions,
    *,
    name: str,
    log: Path,
    array: script.SbatchArray | None = None,
) -> str:
    """Write the script that trains the run in `out`, or with `array` one of several runs."""
    driver_flags = ["--out", out]
    if any(map(_uses_hub, configs)):
        # The job reads the cache that the checks have filled, whatever HF_HOME is on its nodes.
        driver_flags.append(f"--hub-cache={hub.cache_folder()}")
    command = processes.python("rankwise", "train", "--out", out, f"--ranks={ranks}", *options.watch.flags())
    if any(map(list_specs, configs)):
        command.append("--trust-code")  # the submission has checked that, and a node may not see the user's key
    return render_job(options, name=name, log=log, driver_flags=driver_flags, command=command, ranks=ranks, array=array)


def write_scoring_script(run: RunFolder, options: SubmitOptions) -> None:
    """Store the script that the run's driver queues for new checkpoints, if the run has eval.tasks."""
    config = run.manifest().config
    if not config.eval.tasks:
        run.scoring.script_file.unlink(missing_ok=True)
        return
    cpu_only = config.train.device == "cpu"
    site = options.site.for_cpu_jobs() if cpu_only else options.site
    # With --nice it does not take a requeued run's turn, where the number of a user's jobs is limited.
    site = site.model_copy(update={"sbatch": ["--nice", *site.sbatch]})
    seconds = script.short_time_limit(site, options.seconds, SCORING_SECONDS, cpu_only=cpu_only)
    text = render_task(SubmitOptions(site, seconds), run.scoring, cpu_only=cpu_only)
    files.write_atomic(run.scoring.script_file, text)


def _uses_hub(config: Config) -> bool:
    names = [config.model.init_from, config.model.hf_config, config.data.tokenizer]
    return any(name and name != "bytes" and not files.user_path(name).exists() for name in names)
