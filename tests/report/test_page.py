import base64
import io
import os
import re
import shutil
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from rankwise import api
from rankwise.cli import main
from rankwise.core import lock
from rankwise.store.run import RunFolder
from tests.report.runs import (
    QUEUE_SECONDS,
    START_SECONDS,
    STEP_SECONDS,
    empty_run,
    long_run,
    note,
    short_run,
    write_rows,
)
from tests.tiny import rankwise
from tests.train.forked_ranks import rankwise_on_ranks

MARKUP = "<img src=x onerror=alert(1)>&amp;{{ 7*7 }}"


@pytest.fixture
def view(browser, tmp_path):
    """Open the report of some runs, and check that the page loads nothing and fits its window."""

    @contextmanager
    def view(*runs, width=1200):
        path = api.report(runs, out=tmp_path / "report.html")
        urls = []
        console_messages = []
        with browser.new_page() as page:
            page.set_viewport_size({"width": width, "height": 800})
            page.on("request", lambda request: urls.append(request.url))
            page.on("console", lambda message: console_messages.append(message.text))
            page.goto(path.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("script, img, iframe, link").count() == 0
            yield page
        assert [url for url in urls if not url.startswith("data:")] == [path.as_uri()]
        assert console_messages == []

    return view


def figure(page, title):
    return page.locator(f'figure[data-title="{title}"]')


def titles(page):
    return set(page.eval_on_selector_all("figure[data-title]", "all => all.map(each => each.dataset.title)"))


def figures(page):
    labels = page.locator(".figures dt").all_inner_texts()
    values = page.locator(".figures dd").all_inner_texts()
    return dict(zip(labels, values, strict=True))


@pytest.mark.browser
def test_a_real_run_shows_its_curves_attempts_ranks_and_settings(view, finished_run):
    with view(finished_run, width=400) as page:
        assert page.inner_text("header .state") == "finished"
        assert titles(page) >= {"Loss", "Learning rate", "Gradient norm", "Tokens per second", "MFU"}
        assert figures(page)["Validation loss"] == f"{RunFolder(finished_run).metrics()[-1]['val_loss']:.3f}"
        assert page.locator("#timeline line.save").count() > 0
        assert re.search(r"muon_lr\s+0.002", page.inner_text("#settings"))


@pytest.mark.browser
@pytest.mark.slow
def test_a_long_run_on_256_ranks_is_small_and_keeps_its_spike_and_its_straggler(view, tmp_path):
    run = long_run(tmp_path / "run", 44_000, 256, reading_seconds=240, spike=33_333, slow=201)
    with view(run.path) as page:
        assert (tmp_path / "report.html").stat().st_size < 10**6
        training_seconds = 44_000 * STEP_SECONDS
        all_seconds = training_seconds + sum(QUEUE_SECONDS) + 2 * START_SECONDS
        assert figures(page)["Spent training"] == f"{training_seconds / all_seconds:.0%}"
        assert "preempted" in page.inner_text("#attempts")

        band = figure(page, "Loss").locator("polygon").first.get_attribute("points")
        points = np.array(re.findall(r"-?[\d.]+", band), float).reshape(-1, 2)
        lefts, tops = points[points[:, 0] > 20].T  # without the high losses at the start
        assert lefts[tops.argmin()] == pytest.approx(100 * 33_333 / 44_000, abs=0.5)

        heat_map = page.locator("figure.heat", has_text="temperature")
        assert "201" in heat_map.locator("p").inner_text()
        assert heat_map.locator("image").bounding_box()["height"] >= 2 * 256
        _, _, encoded = heat_map.locator("image").get_attribute("href").partition(",")
        picture = Image.open(io.BytesIO(base64.b64decode(encoded)))
        rows = np.asarray(picture.convert("RGB"), float).mean(axis=(1, 2))
        assert len(rows) == 256
        assert np.abs(rows - np.median(rows)).argmax() == 201


@pytest.mark.browser
def test_a_watched_job_that_failed_has_its_cause_on_top_its_text_as_text_and_no_secret(view, tmp_path, monkeypatch):
    secrets = {"WANDB_API_KEY": "0f" * 20, "DB_PASSWORD": "correct-horse", "ONLY_THE_JOBS_TOKEN": "a1B2c3D4" * 4}
    script = tmp_path / "job.py"
    script.write_text(
        f"import os\nprint(*(os.environ[name] for name in {list(secrets)}), flush=True)\n"
        f"raise OSError(28, 'No space left on device', {MARKUP!r})"
    )
    run = tmp_path / MARKUP
    rankwise("watch", "--out", run, "--", sys.executable, script, env=secrets, status=1)
    for name in ("WANDB_API_KEY", "DB_PASSWORD"):
        monkeypatch.setenv(name, secrets[name])
    with view(run) as page:
        assert page.inner_text("h1") == MARKUP
        assert page.inner_text("header .state") == "failed (disk-full)"
        assert api.doctor(run).fix in page.inner_text(".verdict")
        assert page.locator(".verdict").bounding_box()["y"] < 150
        assert MARKUP in page.inner_text("#log")
        assert "[hidden] [hidden] [hidden]" in page.inner_text("#log")
        assert not any(value in page.content() for value in secrets.values())


@pytest.mark.browser
def test_a_run_that_is_running_is_shown_up_to_its_torn_last_line(view, tmp_path):
    run = empty_run(tmp_path / "run", train={"steps": 100})
    note(run, "start", 0, step=0, host=os.uname().nodename)
    write_rows(run.metrics_file, [{"step": 1, "loss": 5.0}, {"step": 2, "loss": None}, {"step": 3, "loss": 4.0}])
    with run.metrics_file.open("a") as file:
        file.write('{"step": 4, "lo')
    with lock.claim(run.path), view(run.path) as page:
        assert page.inner_text("header .state") == "running"
        assert figures(page)["Step"] == "3 of 100"
        assert titles(page) == {"Loss"}


@pytest.mark.browser
def test_several_runs_are_overlaid_ranked_and_set_against_the_value_they_differ_in(view, tmp_path):
    floors = {1e-3: 2.9, 2e-3: 2.6, 4e-3: 3.1}
    runs = [long_run(tmp_path / f"{MARKUP}{lr}", 400, 1, lr=lr, floor=floor).path for lr, floor in floors.items()]
    with view(*runs) as page:
        assert page.locator("#ranking td.long").all_inner_texts() == [runs[1].name, runs[0].name, runs[2].name]
        assert page.inner_text("#best") == runs[1].name
        assert figure(page, "Validation loss").locator("polyline").count() == 3
        dots = [dot.bounding_box() for dot in figure(page, "Final loss against optim.lr").locator("circle").all()]
        first, best, worst = (dot["y"] for dot in sorted(dots, key=lambda dot: dot["x"]))
        assert best > first > worst  # y is measured from the top


@pytest.mark.browser
def test_a_branch_counts_its_parents_tokens_and_hours_and_is_drawn_from_its_fork(view, finished_run, tmp_path):
    parent = shutil.copytree(finished_run, tmp_path / "parent")
    branch = tmp_path / "branch"
    rankwise_on_ranks(2, "train", "--from", f"{parent}@30", "train.batch=14", "train.steps=35", "--out", branch)

    def hours(run, ranks, step_tokens):
        return [ranks * step_tokens / row["tokens_per_s"] / 3600 for row in RunFolder(run).metrics()]

    ranking = api.compare([parent, branch])
    (trial,) = [trial for trial in ranking.trials if trial.name == "branch"]
    assert (ranking.unlike, trial.tokens, trial.values["from"]) == ([], 40 * 7 * 16, f"{parent}@30")
    assert trial.gpu_hours == pytest.approx(sum(hours(branch, 2, 14 * 16)))
    assert trial.parent_gpu_hours == pytest.approx(sum(hours(parent, 1, 7 * 16)[:30]))

    def first_left(chart):
        return float(
            chart.locator("g.curve", has_text="branch").locator("polyline").get_attribute("points").split(",")[0]
        )

    with view(parent, branch) as page:
        for title, label in (("Training loss", "step"), ("Training loss against tokens", "tokens")):
            chart = figure(page, title)
            assert chart.locator(".x-title, .y-title").all_text_contents() == [label, "Training loss"]
            assert (chart.locator("line.fork").get_attribute("x1"), first_left(chart)) == ("75.0%", 75)
        chart = figure(page, "Training loss against GPU hours")
        assert chart.locator("line.fork").get_attribute("x1") == f"{first_left(chart)}%"

    shutil.rmtree(parent)
    with view(branch, long_run(tmp_path / "other", 40, 1).path) as page:
        assert first_left(figure(page, "Training loss")) == 2.5  # it shows its parent's steps now
    with view(branch) as page:
        assert titles(page) >= {"Loss against tokens", "Loss against GPU hours"}


def test_a_comparison_writes_paths_as_they_were_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [short_run(tmp_path / name, 2.0, {"train.loss": f"{tmp_path}/{name}.py:loss"}).path for name in "ab"]
    page = api.report(runs).read_text()
    assert "<td>a.py:loss</td>" in page
    assert "/a.py:loss" not in page  # neither in the table, nor cut off below a chart


def test_the_command_says_where_the_page_is_and_overwrites_only_a_page(finished_run, tmp_path, capsys):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert [main(["report", str(run)]) for _ in range(2)] == [0, 0]
    assert capsys.readouterr().out == f"{run}/report.html\n" * 2
    before = (run / "metrics.jsonl").read_bytes()
    for words in ([run, "--out", run / "metrics.jsonl"], [run / "logs"], [run / "logs/train.log"]):
        assert main(["report", *map(str, words)]) == 2
        assert capsys.readouterr().err.count("\n") == 1
    assert (run / "metrics.jsonl").read_bytes() == before
