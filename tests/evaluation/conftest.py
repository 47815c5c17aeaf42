import pytest

from rankwise import api
from tests.report.runs import write_rows
from tests.tiny import WORDS

RECORDS = [
    {
        "start": f"{before} {word[:-1]}",
        "ends": [word[-1], "#", "zq"],
        "text": f"{before} {word} and a cat sat on it",
    }
    for before, word in zip(WORDS, WORDS[3:], strict=False)
    if len(word) > 2
]
TASKS = {
    "pick": "output_type: multiple_choice\ndoc_to_text: start\ndoc_to_choice: ends\ndoc_to_target: 0\n"
    "target_delimiter: ''\nmetric_list: [{metric: acc}]",
    "read": "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: text\n"
    "metric_list: [{metric: bits_per_byte}]",
    "write": "output_type: generate_until\ndoc_to_text: start\ndoc_to_target: text\n"
    "generation_kwargs: {until: [' '], max_gen_toks: 4}\nmetric_list: [{metric: exact_match}]",
}


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    """A folder with a task of each kind. Their data is named relative to it."""
    folder = tmp_path_factory.mktemp("tasks")
    write_rows(folder / "words.jsonl", RECORDS)
    source = f"dataset_path: json\ndataset_kwargs: {{data_files: {{test: words.jsonl}}, cache_dir: {folder}/.cache}}"
    for name, keys in TASKS.items():
        (folder / f"{name}.yaml").write_text(f"task: {name}\n{source}\ntest_split: test\n{keys}\n")
    return folder


@pytest.fixture(scope="session")
def exported(finished_run, tmp_path_factory):
    return api.export(finished_run, out=tmp_path_factory.mktemp("exported"))
