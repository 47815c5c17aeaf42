"""Tokenizing as a job. On Slurm, an array of CPU tasks shares the parts, and the merge also does any part left over."""

from dataclasses import replace
from pathlib import Path

from rankwise.core import lock
from rankwise.core.console import log
from rankwise.data.folder import TokenManifest, read_manifest
from rankwise.data.inputs import is_stream
from rankwise.data.tokenizer import load_tokenizer
from rankwise.doctor.job_folder import diagnose_job_folder
from rankwise.errors import JobFailed, UserError
from rankwise.jobs import queued
from rankwise.jobs.in_process import run_in_process
from rankwise.jobs.job_limit import fit_array
from rankwise.jobs.local import stopped
from rankwise.jobs.scripts import SubmitOptions, render_task
from rankwise.jobs.submit import JobSpec, SubmitResult, submit
from rankwise.jobs.supervisor import StopSignals
from rankwise.jobs.task import Task
from rankwise.jobs.wait import wait_for_array
from rankwise.slurm import env
from rankwise.slurm.site import CpuJobs
from rankwise.store.task import MERGE
from rankwise.store.tokens import TokenFolder
from rankwise.tokenize import pipeline
from rankwise.tokenize.doubts import warn_before_queue
from rankwise.tokenize.engine import Engine
from rankwise.tokenize.parts import run_parts
from rankwise.tokenize.pipeline import TokenizeRequest
from rankwise.tokenize.plan import WorkFolder
from rankwise.watch.options import STALL_SECONDS

MAX_TASKS = 32  # more would only wait for the file system
WORKERS = 4  # a task's cores, unless --workers or the site says otherwise
MEMORY_MIB = 4096


def tokenize(request: TokenizeRequest) -> TokenManifest:
    """Make or finish a token folder on this machine."""
    folder = TokenFolder(request.out)
    work = WorkFolder(request.out)
    with queued.claim(folder), pipeline.tidy_work_folder(work):
        tokenizer = load_tokenizer(request.tokenizer)
        engine = Engine(tokenizer, request.workers)
        plan = pipeline.make_plan(request, tokenizer)
        finished = pipeline.check_folder(work, plan, tokenizer)
        if finished:
            return finished
        pipeline.set_up(work, plan, tokenizer)
        folder.record_start(total=0, shards=[0])
        with run_in_process(folder, STALL_SECONDS) as task:
            return pipeline.complete(work, plan, engine, task)


def submit_tokenizing(request: TokenizeRequest, options: SubmitOptions) -> SubmitResult:
    for name in request.inputs:
        if is_stream(name):
            raise UserError(f"The input {name} is a stream, which a Slurm job cannot read. Save it as a file first.")
    folder = TokenFolder(request.out)
    work = WorkFolder(request.out)
    tokenizer = load_tokenizer(request.tokenizer)
    options = _with_resources(options, request.workers)

    def check() -> JobSpec:
        if not options.dry_run:
            pipeline.finish_renames(work)
        with pipeline.explain_broken_record(work):
            plan = pipeline.make_plan(request, tokenizer)
        if pipeline.check_folder(work, plan, tokenizer):
            return JobSpec([], set_up=None)
        with pipeline.explain_broken_record(work):
            pipeline.check_chats(plan, tokenizer)
        warn_before_queue(plan, tokenizer)
        tasks, merge_in_task = fit_array(count_tasks(len(plan.parts)), options)

        def set_up() -> None:
            pipeline.set_up(work, plan, tokenizer)
            folder.record_start(total=0, shards=[0] * tasks)
            folder.task(MERGE).log.unlink(missing_ok=True)

        scripts = [
            render_task(options, folder.task("0"), cpu_only=True, array_size=tasks),
            render_task(options, folder.task(MERGE), cpu_only=True),
        ]
        return JobSpec(scripts, set_up, cpu_only=True, merge_in_task=merge_in_task)

    result = submit(folder, options, check)
    if result.job_ids:
        log.info(f"Job {result.job_ids[0]} tokenizes, and job {result.job_ids[1]} merges. See {folder.logs}.")
    return result


def wait(out: Path) -> TokenManifest:
    folder = TokenFolder(out)
    if not folder.is_job():
        raise UserError(f"No tokenizing was queued in {out}. Check the path.")
    wait_for_array(folder)
    if folder.is_finished():
        return read_manifest(out)
    if folder.stop_file.exists():
        raise stopped(folder, StopSignals())
    found = diagnose_job_folder(folder)
    raise JobFailed(f"{out} is not finished. {found.summary}\n{folder.resume_advice}", found)


def run_task(task: Task) -> None:
    work = WorkFolder(task.job_path)
    workers = env.number("CPUS_PER_TASK", WORKERS)
    if task.index is not None:
        plan = work.plan()
        tasks = len(work.job.numbered_tasks()) or count_tasks(len(plan.parts))  # version 0.1.0 did not record them
        own_parts = range(task.index, len(plan.parts), tasks)
        run_parts(work, plan, pipeline.saved_engine(work, plan, workers), own_parts, task)
        log.info(f"This task's parts are done: {len(own_parts)} of the {len(plan.parts)}.")
        return
    with lock.claim(work.out), pipeline.tidy_work_folder(work):
        if not work.job.is_finished():
            plan = work.plan()
            pipeline.complete(work, plan, pipeline.saved_engine(work, plan, workers), task)
    log.info(f"{work.out} is finished.")


def count_tasks(parts: int) -> int:
    return min(max(1, parts), MAX_TASKS)


def _with_resources(options: SubmitOptions, workers: int | None) -> SubmitOptions:
    """Ask for a task's cores and memory. On a CPU partition, the script gets its cores' share of the memory."""
    cpu = options.site.cpu or CpuJobs()
    site = options.site.for_cpu_jobs()
    cores = workers or cpu.cpus or WORKERS
    memory = site.memory_per_gpu
    if memory and not cpu.memory:
        memory = min(memory, MEMORY_MIB)
    return replace(options, site=site.model_copy(update={"cpus_per_gpu": cores, "memory_per_gpu": memory}))
