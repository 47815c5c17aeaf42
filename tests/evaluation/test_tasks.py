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

EOS = 256
CONTEXT = 16


def log_prob(model, context, text):
    """Compute the log-probability of a text with the training model, in the rolling windows that lm-eval uses."""
    ids = [*context, *text.encode()]
    total = 0.0
    for first in range(len(context), len(ids), CONTEXT):
        end = min(first + CONTEXT, len(ids))
        inputs = ids[: end - 1][-CONTEXT:]
        targets = ids[first:end]
        log_probs = model.logits(torch.tensor([inputs]))[0].log_softmax(1)[-len(targets) :]
        total += log_probs[range(len(targets)), targets].sum().item()
    return total


def expected_accuracy(model):
    correct = 0
    for record in RECORDS:
        log_probs = [log_prob(model, record["start"].encode(), end) for end in record["ends"]]
        if log_probs[0] == max(log_probs):
            correct += 1
    return correct / len(RECORDS)


def expected_bits_per_byte(model):
    nats = -sum(log_prob(model, [EOS], record["text"]) for record in RECORDS)
    size = sum(len(record["text"].encode()) for record in RECORDS)
    return nats / math.log(2) / size


def expect_own_answers_but_two(run, tasks):
    """Change the task `write`, so that the model's greedy answers are correct except for the first two."""
    texts = [api.generate(run, record["start"], max_tokens=4, temperature=0) for record in RECORDS]
    answers = [text.partition(" ")[0] for text in texts]
    assert len(set(answers)) > 3
    assert min(map(len, answers)) < max(map(len, answers))  # some stop early, at a space
    answers[0] += "?"
    answers[1] += "?"
    records = [record | {"answer": answer} for record, answer in zip(RECORDS, answers, strict=True)]
    write_rows(tasks / "words.jsonl", records)
    definition = tasks / "write.yaml"
    definition.write_text(definition.read_text().replace("target: text", "target: answer"))


def test_each_kind_of_task_gets_the_correct_score(seeded_run, tasks, tmp_path, capsys):
    run = shutil.copytree(seeded_run, tmp_path / "run")
    tasks = shutil.copytree(tasks, tmp_path / "tasks")
    model = open_run(seeded_run).model
    expect_own_answers_but_two(run, tasks)

    scores = {score.task: score.metrics for score in api.evaluate(run, tasks=[tasks]).scores}
    assert scores.keys() == {"pick", "read", "write"}
    assert scores["pick"] == pytest.approx({"acc": expected_accuracy(model)})
    assert scores["read"] == pytest.approx({"bits_per_byte": expected_bits_per_byte(model)})
    assert scores["write"] == pytest.approx({"exact_match": 1 - 2 / len(RECORDS)})

    # A score with --limit is printed, but not saved.
    assert main(["eval", str(run), "--tasks", str(tasks / "pick.yaml"), "--limit", "2", "--fewshot", "1"]) == 0
    assert capsys.readouterr().out.endswith("2 examples\n")
    saved = [(row["step"], row["task"]) for row in RunFolder(run).scores.rows()]
    assert saved == [(1, "pick"), (1, "read"), (1, "write")]


def test_a_group_gives_its_average(exported, tasks, tmp_path):
    folder = shutil.copytree(tasks, tmp_path / "tasks")
    (folder / "again.yaml").write_text("include: pick.yaml\ntask: again\ndoc_to_target: 1")
    (folder / "both.yaml").write_text("group: both\ntask: [pick, again]\naggregate_metric_list: [{metric: acc}]")
    alone = api.evaluate(exported, tasks=[folder / "pick.yaml", folder / "again.yaml"]).scores
    (both,) = api.evaluate(exported, tasks=[folder / "both.yaml"]).scores
    assert both.task == "both"
    assert both.metrics == pytest.approx({"acc": sum(score.metrics["acc"] for score in alone) / 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [("task: [", "is not valid YAML"), ("name: mine", "defines no task"), ("task: mine", "did not load")],
)
def test_a_broken_task_is_named(exported, text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=f"mine.yaml {message}"):
        api.evaluate(exported, tasks=[tmp_path / "mine.yaml"])


@pytest.mark.slow
def test_the_names_of_tasks_groups_and_tags_are_known_and_a_typo_is_caught():
    assert task_names.resolve(["hellaswag", "mmlu", "ai2_arc", "mmlu"]) == ["hellaswag", "mmlu", "ai2_arc"]
    with pytest.raises(UserError, match="Did you mean hellaswag"):
        task_names.resolve(["helaswag"])


@pytest.mark.gpu
def test_a_gpu_gives_the_scores_that_the_cpu_does(seeded_run, tokens, tasks, tmp_path):
    model = api.export(seeded_run, out=tmp_path)
    cpu = api.evaluate(model, data=tokens, tasks=[tasks], device="cpu")
    gpu = api.evaluate(model, data=tokens, tasks=[tasks], device="cuda")
    assert gpu.loss == pytest.approx(cpu.loss, abs=1e-3)
    assert [score.metrics for score in gpu.scores] == [pytest.approx(score.metrics, abs=1e-3) for score in cpu.scores]
