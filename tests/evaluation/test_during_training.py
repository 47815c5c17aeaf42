"""eval.tasks"""

import shutil

import pytest

from rankwise import api
from rankwise.errors import UserError
from rankwise.store.run import RunFolder
from rankwise.store.scores import Score
from rankwise.sweep.grid import parse_grid
from tests.jobs.queued_run import Job, write_site
from tests.tiny import SETTINGS, curve, last_step, rankwise, train_words


def scored(run):
    return {(row["step"], row["task"]) for row in RunFolder(run).scores.rows() if "metrics" in row}


@pytest.mark.slow
def test_a_run_goes_on_while_it_is_scored_and_through_a_task_that_fails(start, tokens, tasks, tmp_path):
    run, broken = tmp_path / "run", tmp_path / "broken.yaml"
    broken.write_text("task: broken")
    endless = ["train.steps=1000000", "checkpoint.every=50", "optim.schedule=constant"]
    command = start(*train_words(tokens, run, *endless, f"eval.tasks={tasks / 'pick.yaml'},{broken}"))
    command.until(lambda: any("error" in row for row in RunFolder(run).scores.rows()), pause=0.2)
    step = min(scored(run))[0]
    assert last_step(run) > step
    scorer = next(child for child in command.children() if "scoring" in child.cmdline())
    api.stop(run)
    assert "stopped at step" in command.finish().out
    assert not scorer.is_running()
    assert len(curve(run)) == last_step(run)
    assert "<td>pick<td>acc" in api.report(run).read_text()


@pytest.mark.slow
@pytest.mark.slurm
def test_on_slurm_a_job_of_its_own_scores_the_last_checkpoints(slurm, tokens, tasks, tmp_path):
    run = tmp_path / "run"
    rankwise(*train_words(tokens, run, f"eval.tasks={tasks / 'pick.yaml'}"), "--site", write_site(tmp_path))
    assert Job(slurm, run).ends().state == "finished"
    slurm.until(lambda: not slurm.run("squeue", "--noheader"), 240)
    assert scored(run) >= {(30, "pick"), (40, "pick")}
    assert "to score the latest checkpoint" in Job(slurm, run).log


def test_a_missing_task_is_refused_before_anything_is_written(tokens, tmp_path):
    with pytest.raises(UserError, match="no task file or folder"):
        api.train("tiny", SETTINGS | {"data.path": tokens, "eval.tasks": "./none.yaml"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_sweep_takes_the_commas_as_a_list_of_tasks():
    assert parse_grid(["eval.tasks=piqa,sciq", "optim.lr=1,2"])[0] == {"eval.tasks": "piqa,sciq"}


def test_the_scores_of_undone_steps_are_forgotten(finished_run, tmp_path):
    run = RunFolder(shutil.copytree(finished_run, tmp_path / "run"))
    undone = run.checkpoints.at(40)
    for step in (30, 40):
        run.scores.add(step, "pick", [Score(task="pick", metrics={"acc": 0.5}, stderr={}, examples=2)])
    assert not run.checkpoints.was_undone(undone)
    run.roll_back(30)
    assert (scored(run.path), run.checkpoints.was_undone(undone)) == ({(30, "pick")}, True)
