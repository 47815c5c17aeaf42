import math
import shutil

import pytest
import torch

from rankwise import api
from rankwise.cli import main
from rankwise.errors import UserError
from rankwise.evaluation import task_names
from rankwise.model.trained import open_run
from rankwise.store.run import RunFolder
from tests.evaluation.conftest import RECORDS
from tests.report.runs import write_rows

EOS, CONTEXT = 256, 16


def log_prob(model, context, text):
    """By the training model, in windows as lm-eval rolls them."""
    ids, total = [*context, *text.encode()], 0.0
    for first in range(len(context), len(ids), CONTEXT):
        stop = min(first + CONTEXT, len(ids))
        rows = model.logits(torch.tensor([ids[: stop - 1][-CONTEXT:]]))[0].log_softmax(1)[first - stop :]
        total += rows[range(stop - first), ids[first:stop]].sum().item()
    return total


def test_each_kind_of_task_gets_the_score_that_the_model_earns(seeded_run, tasks, tmp_path, capsys):
    run, model = shutil.copytree(seeded_run, tmp_path / "run"), open_run(seeded_run).model
    picked = [max(each["ends"], key=lambda end: log_prob(model, each["start"].encode(), end)) for each in RECORDS]
    written = [api.generate(run, each["start"], max_tokens=4, temperature=0).partition(" ")[0] for each in RECORDS]
    assert len(set(written)) > 3
    assert min(map(len, written)) < max(map(len, written))  # some stop early, at a space
    tasks = shutil.copytree(tasks, tmp_path / "tasks")
    (tasks / "write.yaml").write_text((tasks / "write.yaml").read_text().replace("target: text", "target: answer"))
    records = [each | {"answer": written[at] + "?" * (at < 2)} for at, each in enumerate(RECORDS)]
    write_rows(tasks / "words.jsonl", records)
    right = [each["ends"][0] for each in RECORDS]
    nats = -sum(log_prob(model, [EOS], each["text"]) for each in RECORDS)
    expected = {
        "pick": {"acc": sum(map(str.__eq__, picked, right)) / len(right)},
        "read": {"bits_per_byte": nats / math.log(2) / sum(len(each["text"].encode()) for each in RECORDS)},
        "write": {"exact_match": 1 - 2 / len(RECORDS)},
    }
    found = api.evaluate(run, tasks=[tasks])
    assert {score.task: pytest.approx(score.metrics) for score in found.scores} == expected

    assert main(["eval", str(run), "--tasks", str(tasks / "pick.yaml"), "--limit", "2", "--fewshot", "1"]) == 0
    assert capsys.readouterr().out.endswith("2 examples\n")
    assert [(row["step"], row["task"]) for row in RunFolder(run).scores.rows()] == [(1, name) for name in expected]


def test_a_group_gives_its_average(exported, tasks, tmp_path):
    folder = shutil.copytree(tasks, tmp_path / "tasks")
    (folder / "again.yaml").write_text("include: pick.yaml\ntask: again\ndoc_to_target: 1")
    (folder / "both.yaml").write_text("group: both\ntask: [pick, again]\naggregate_metric_list: [{metric: acc}]")
    alone = api.evaluate(exported, tasks=[folder / "pick.yaml", folder / "again.yaml"]).scores
    (both,) = api.evaluate(exported, tasks=[folder / "both.yaml"]).scores
    assert (both.task, both.metrics) == ("both", pytest.approx({"acc": sum(s.metrics["acc"] for s in alone) / 2}))


@pytest.mark.parametrize(
    ("text", "message"),
    [("task: [", "is not valid YAML"), ("name: mine", "defines no task"), ("task: mine", "did not load")],
)
def test_a_broken_task_is_named(exported, text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=f"mine.yaml {message}"):
        api.evaluate(exported, tasks=[tmp_path / "mine.yaml"])


@pytest.mark.slow
def test_the_names_of_tasks_groups_and_tags_are_known_and_a_slip_is_caught():
    assert task_names.resolve(["hellaswag", "mmlu", "ai2_arc", "mmlu"]) == ["hellaswag", "mmlu", "ai2_arc"]
    with pytest.raises(UserError, match="Did you mean hellaswag"):
        task_names.resolve(["helaswag"])


@pytest.mark.gpu
def test_a_gpu_gives_the_scores_that_the_cpu_does(seeded_run, tokens, tasks, tmp_path):
    model = api.export(seeded_run, out=tmp_path)
    cpu, gpu = (api.evaluate(model, data=tokens, tasks=[tasks], device=device) for device in ("cpu", "cuda"))
    assert gpu.loss == pytest.approx(cpu.loss, abs=1e-3)
    assert [score.metrics for score in gpu.scores] == [pytest.approx(score.metrics, abs=1e-3) for score in cpu.scores]
