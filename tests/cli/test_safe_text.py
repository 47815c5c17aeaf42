"""Secrets stay out of what rankwise writes and prints, and names stay text. All secrets here are made up."""

import json
import logging
import os
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise import api
from rankwise.cli import main
from rankwise.core import redact, terminal
from rankwise.core.console import log
from tests.tiny import rankwise, write_corpus

KEY = "made-up-key-123456"
LABELLED = [
    "['train.py', '--api-key', '{}']",
    '["train.py", "--token", "{}"]',
    "['--wandb_key',\n '{}']",
    "Namespace(hf_token='{}', lr=0.1)",
    '{{"apiKey": "{}"}}',
    '{{\\"client_secret\\": \\"{}\\"}}',
    "os.environ['HF_TOKEN'] = '{}'",
    "python a.py --hf-token \\\n    {}",
    "python a.py --password='{} and more'",
    "model.args.api_key={}",
    "PGPASSWORD={} psql",
    "AWS_SECRET_ACCESS_KEY  :  {}",
    "password=SecretStr('{}')",
    "x-api-key: {}",
    "{{'Authorization': 'Basic {}'}}",
    "https://example.org/a?x=1&token={}&page=2",
    "https://example.org/a?X-Amz-Signature={}",
    "postgres://me:p@{}@example.org/db",
    "wandb login {}",
    "Your API key is {}.",
]
HARMLESS = [
    "lens steer --token Amsterdam",
    "--eos-token=<|endoftext|> --text-key raw_content_v10",
    "eos_token: 'end-of-turn-2024'",
    "KeyError: unknown key optim.beta12",
    'export HF_TOKEN="$MY_TOKEN" PASSWORD=${PASSWORD} API_KEY=$(cat key.txt)',
    "GOOGLE_APPLICATION_CREDENTIALS=/home/me/key.json",
    "login(token=os.environ['HF_TOKEN'], api_key=args.api_key)",
    "git+ssh://git@example.org/lab/code",
    "hf://datasets/lab/corpus@main/a.parquet",
    "turkey=roasted-for-120-minutes compat=version-1-2-3",
    "task-with-a-long-name-of-many-words",
    "--use-auth-token --output_dir out",
    "Enter the password again",
    "train auto train.tokens=2.5B --tokenizer meta-llama/Llama-3.2-1B",
    "--model_key gpt2-124M --dataset-key wikitext-103-raw-v1 --s3-key data/train-00001.parquet",
    "Unexpected key: model.layers.12.self_attn.q_proj.weight",
    "time per token: 12.345ms, loss/token=2.3456e-01",
]


@pytest.mark.parametrize("form", LABELLED)
def test_a_labelled_value_is_hidden(form):
    hidden = redact.without(form.format(KEY))
    assert "made-up" not in hidden
    assert "123456" not in hidden
    assert redact.without(hidden) == hidden


@pytest.mark.parametrize("line", HARMLESS)
def test_everyday_words_stay(line):
    assert redact.without(line) == line


@pytest.mark.parametrize(
    "value", ["3f2b8c1e-9a4d-4e7b-b0c5-71d2e6a8f934", "lab_live_4eC39HqLyjWDarjt", "Zm9v/YmFy+c2VjcmV0"]
)
def test_a_random_value_is_hidden_after_any_key(value):
    assert redact.without(f"--model-key {value}") == "--model-key [hidden]"


def test_a_weak_password_in_the_environment_does_not_hide_paths(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "student")
    assert redact.without("/home/student/run got student") == "/home/student/run got [hidden]"


def test_settings_are_labelled_by_their_keys():
    settings = {"model": {"args": {"api_key": "swordfish", "norm": "layer-norm"}}, "steps": 4}
    assert redact.without_in(settings) == {"model": {"args": {"api_key": "[hidden]", "norm": "layer-norm"}}, "steps": 4}


@given(st.text())
def test_escaped_text_has_no_control_character_and_json_keeps_its_value(text):
    assert not {"\x1b", "\x9b", "\x07", "\x08", "\u202e"} & set(terminal.escape(text + "\x1b\x9b\x07\x08\u202e"))
    assert json.loads(terminal.escape(json.dumps(text, ensure_ascii=False))) == text


def test_a_watched_program_gets_its_secrets_and_no_file_or_verdict_keeps_them(tmp_path):
    program = "import os, sys; print(sys.argv); raise ValueError(f'{sys.argv[2]} or {os.environ[\"LAB_TOKEN\"]}?')"
    command = [sys.executable, "-c", program, "--api-key", "only-in-the-command"]
    watched = rankwise("watch", "--out", tmp_path, "--", *command, env={"LAB_TOKEN": "only-in-the-shell"}, status=1)
    assert "ValueError: only-in-the-command or only-in-the-shell?" in watched.err  # the program's own output
    assert "rankwise:   ValueError: [hidden] or [hidden]?" in watched.err
    api.report(tmp_path)
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        assert "only-in-the" not in path.read_text(), path


def test_doctor_hides_the_secrets_of_any_log(tmp_path, capsys):
    file = tmp_path / "job.log"
    file.write_text(f"Traceback (most recent call last):\nValueError: {'word ' * 16}api_key={KEY} is wrong\n")
    for flags in ([], ["--json"]):
        main(["doctor", str(file), *flags])
        printed = capsys.readouterr().out
        assert "api_key=[hidden]" in printed
        assert KEY not in printed


@pytest.mark.parametrize("form", ["--token={}", "DB_PASSWORD={}", "https://me:{}@example.org/data"])
def test_what_a_report_hides_is_refused_in_a_script(form, tmp_path):
    queueing = api.Queueing("snellius-a100", dry_run=True)
    with pytest.raises(api.UserError, match="would contain a secret") as refusal:
        api.submit(["echo", form.format(KEY)], out=tmp_path, queueing=queueing)
    assert KEY not in str(refusal.value)


def test_a_site_is_shown_without_its_secrets(tmp_path, capsys):
    site = tmp_path / "site.toml"
    site.write_text(f'gpus_per_node = 0\ncpus_per_gpu = 1\n[env]\nHF_TOKEN = "{KEY}"\nHF_HOME = "/scratch"\n')
    assert main(["site", "show", str(site)]) == 0
    assert tomllib.loads(capsys.readouterr().out)["env"] == {"HF_TOKEN": "[hidden]", "HF_HOME": "/scratch"}


def test_a_usage_error_quotes_no_secret_and_no_escape_code(capsys):
    with pytest.raises(SystemExit):
        main(["status", ".", "--password", "swordfish", "\x1b[2J"])
    assert "--password [hidden] \\u001b[2J" in capsys.readouterr().err


def test_a_notice_is_safe_for_the_handlers_of_other_programs(monkeypatch):
    records = []
    handler = logging.Handler()
    monkeypatch.setattr(handler, "emit", records.append)
    monkeypatch.setattr(log, "handlers", [handler])
    log.warning("%s has password=%s", "a\x1b[2J", "swordfish")
    assert records[0].getMessage() == "a\\u001b[2J has password=[hidden]"


@pytest.mark.parametrize(("name", "shown"), [("a\x1b]0;x\x07", "a\\u001b]0;x\\u0007"), ("a\rb", "a\\u000db")])
def test_a_name_stays_text_in_results_and_errors(name, shown, tmp_path, capsys):
    corpus = write_corpus(tmp_path / "text.jsonl", documents=3)
    assert main(["tokenize", str(corpus), "--tokenizer", "bytes", "--out", str(tmp_path / name)]) == 0
    assert f"{shown}: " in capsys.readouterr().out
    assert main(["doctor", str(tmp_path / f"{name}.log")]) == 2
    assert f"{shown}.log" in capsys.readouterr().err


def test_ranks_meet_in_a_temporary_folder_of_any_name(tmp_path, monkeypatch):
    import torch.distributed as dist

    from rankwise.train.distributed import join

    folder = tmp_path / "a#b?rank=7 %41\udce9"
    folder.mkdir()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    join(f"file://{folder}/ranks")
    try:
        assert (folder / "ranks").exists()
    finally:
        dist.destroy_process_group()
