import json
import shutil

import pytest
import torch
import transformers
from rich.cells import cell_len

from rankwise.api import UserError, lens
from rankwise.cli import main
from rankwise.cli.lens import table
from rankwise.lens.evaluate import Item, _spellings, _up_to_readout
from tests.lens.test_merge import their_lens

AWKWARD = '</script><img src=x onerror="document.title=1"><!--\n東京🙂 __DATA__'


@pytest.fixture(scope="module")
def loaded(fitted, model):
    return lens.load(fitted, model, device="cpu")


@pytest.fixture(scope="module")
def smol(published, tmp_path_factory):
    """A real tokenizer and model, under a lens that only shifts each dimension by one."""
    path = tmp_path_factory.mktemp("smol") / "lens.pt"
    torch.save({"J": {3: torch.eye(576).roll(1, 0), 28: torch.eye(576).roll(1, 0)}, "n_prompts": 1}, path)
    return lens.load(path, published("HuggingFaceTB/SmolLM2-135M-Instruct"), device="cpu")


def test_the_readout_is_the_head_on_the_carried_residual(loaded, model):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    output = plain(torch.tensor([list(b"the cat sat")]), output_hidden_states=True)
    residual = output.hidden_states[2][0, [0, -1]]
    for logit_lens, carried in [(False, residual @ loaded.matrices[1].T), (True, residual)]:
        reading = lens.apply(loaded, "the cat sat", layers=[1], positions=[0, -1], logit_lens=logit_lens)
        torch.testing.assert_close(reading.logits[0], plain.lm_head(plain.model.norm(carried))[:, :257])
        torch.testing.assert_close(reading.model_logits, output.logits[0, [0, -1], :257])
    assert lens.apply(loaded, "é a").tokens == ["\\xc3", "\\xa9", " ", "a"]


def test_a_lens_is_for_its_own_model(fitted, model, other_model, tmp_path):
    with pytest.raises(UserError, match="--any-model"):
        lens.load(fitted, other_model)
    assert lens.load(fitted, other_model, any_model=True).prompts == 12
    with pytest.raises(UserError, match="has a width of 8"):
        lens.load(their_lens(tmp_path / "a.pt", torch.eye(8)), model, any_model=True)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "has 0 tokens"),
        ("a" * 257, {}, "takes 1 to 256"),
        ("\udcff", {}, "not valid UTF-8"),
        (["a"], {}, "not a list of roles"),
        ("a", {"layers": "3"}, "Choose among 0-2"),
        ("a", {"positions": [1]}, "not all in the prompt"),
    ],
)
def test_bad_prompts_are_refused(prompt, options, message, loaded):
    with pytest.raises(UserError, match=message):
        lens.apply(loaded, prompt, **options)


def test_the_table_keeps_its_columns_and_no_control_characters():
    grid = lens.Grid(
        tokens=["東京", "\x1b[2J\n", "a" * 30],
        fitted=[False, True, True],
        layers={7: ["🙂", " b", "c"]},
        output=["x", "y", "z"],
    )
    lines = table(grid, 40).split("\n")
    assert [line.split() for line in lines[:3]] == [
        ["position", "0*", "1"],
        ["token", "東京", r"\x1b[2J\n"],
        ["layer", "7", "🙂", "·b"],
    ]
    assert cell_len(lines[1].partition("\\")[0]) == cell_len(lines[2].partition("·")[0]) == lines[3].index("y")
    assert lines[6].split() == ["token", "a" * 11 + "…"]


def test_pass_at_k_is_the_mean_over_items_of_the_best_rank_over_layers(loaded, tmp_path):
    items = [
        {"name": "one", "prompt": "the cat sat on a mat", "intermediates": ["1", "2", 3]},
        {"name": "two", "prompt": "a dog ran", "target": " home", "intermediates": ["4", "many tokens"]},
        {"name": "chat", "prompt": [{"role": "user", "content": "hi"}], "intermediates": [["5", "6"]]},
    ]
    (tmp_path / "items.json").write_text(json.dumps({"items": items}, indent=2))
    scores = lens.evaluate(loaded, tmp_path / "items.json", k=range(1, 258))
    assert (scores.items, scores.intermediates, scores.unscored) == (3, 5, ["many tokens"])
    for logit_lens, found in [(False, scores.jacobian), (True, scores.logit)]:
        ranks = []
        for item, words in zip(items, [["1", "2", "3"], ["4"], ["56"]], strict=True):
            order = lens.apply(loaded, item["prompt"], logit_lens=logit_lens).logits[:, -1].argsort(descending=True)
            ranks.append([min(row.index(ord(char)) + 1 for row in order.tolist() for char in word) for word in words])
        expected = {k: sum(sum(rank <= k for rank in own) / len(own) for own in ranks) / 3 for k in range(1, 258)}
        assert found == pytest.approx(expected)


def test_poetry_is_read_at_the_last_newline(loaded, tmp_path):
    for name, prompt in [("lens-eval-poetry.json", "roses\nare red\nviolets"), ("cut.json", "roses\nare red\n")]:
        (tmp_path / name).write_text(json.dumps({"items": [{"prompt": prompt, "intermediates": list("1234")}]}))
    one, other = (lens.evaluate(loaded, path, k=range(1, 258)) for path in tmp_path.iterdir())
    assert one == other


@pytest.mark.hub
def test_words_and_targets_follow_a_real_tokenizer(smol):
    assert {smol.spell(token) for token in _spellings(smol, ["water"])} == {"water", " water", "Water", " Water"}
    for target, last in [("Paris", " is"), ("7", " ")]:
        assert smol.spell(_up_to_readout(smol, Item("", "The answer is ", [], target), "auto")[-1]) == last


def test_the_commands_print_what_the_functions_return(loaded, fitted, model, tmp_path, capsys):
    common = [str(fitted), "--model", str(model), "--device", "cpu"]
    assert main(["lens", "show", *common, "--prompt", "the cat", "--layers", "0", "2"]) == 0
    assert (
        capsys.readouterr().out
        == table(lens.show(loaded, "the cat", layers=[0, 2]), shutil.get_terminal_size((120, 24)).columns) + "\n"
    )
    (tmp_path / "a.json").write_text('{"items": [{"prompt": "the cat", "intermediates": ["s"]}]}')
    assert main(["lens", "eval", *common, "--data", str(tmp_path / "a.json"), "--k", "257"]) == 0
    assert capsys.readouterr().out.split()[-3:] == ["pass@257", "1.000", "1.000"]
    (tmp_path / "a.json").write_text('{"items": [{"prompt": "the cat"}]}')
    assert main(["lens", "eval", *common, "--data", str(tmp_path / "a.json")]) == 2
    assert "item 1 has no list of words" in capsys.readouterr().err


@pytest.mark.hub
@pytest.mark.browser
@pytest.mark.slow
def test_the_page_works_offline_and_keeps_text_as_text(smol, browser, tmp_path):
    prompt = AWKWARD + " The capital of France is"
    grid = lens.show(smol, prompt, html=tmp_path / "page.html")
    page = browser.new_page()
    errors, requests = [], []
    page.on("pageerror", errors.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "page.html").as_uri())

    def shown(token):
        return token.replace(" ", "·").replace("\n", "\\n")

    heading = page.locator("thead span").all_text_contents()
    assert heading == [shown(token) for token in grid.tokens]
    assert "".join(heading).replace("…", "") == shown(prompt)
    assert page.locator("img").count() == 0
    assert page.locator("thead .unfitted").count() == 16

    cell = page.locator("tbody tr").nth(1).locator("td").last
    assert cell.text_content() == shown(grid.layers[28][-1]) != "·Paris"
    page.check("#logit")
    assert cell.text_content() == "·Paris"
    cell.click()
    assert page.text_content("#word") == "·Paris"
    (paris,) = smol.encode(" Paris")
    for name in ("jacobian", "logit"):
        reading = lens.apply(smol, prompt, positions=[-1], logit_lens=name == "logit")
        logits = torch.cat([reading.logits[:, 0], reading.model_logits])
        expected = ((logits > logits[:, paris, None]).sum(1) + 1).tolist()
        titles = page.locator(f"circle.{name} title").all_text_contents()
        assert [int(title.split()[-1]) for title in titles] == pytest.approx(expected, rel=1e-3)
    assert page.locator("td sup").count() == 3 * len(grid.tokens)
    page.click("#unpin")
    assert page.locator("td sup").count() == 0
    assert (errors, requests) == ([], [(tmp_path / "page.html").as_uri()])
