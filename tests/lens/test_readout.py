import json

import pytest
import torch
import transformers
from rich.cells import cell_len

from rankwise.api import UserError, lens
from rankwise.cli import main
from rankwise.cli.lens.read import format_grid
from rankwise.lens.evaluate import EvalItem, ReadPosition, tokens_for_words, tokens_up_to_readout
from tests.lens.fits import write_reference_lens

ALL_K = range(1, 258)  # the whole vocabulary
AWKWARD = '</script><img src=x onerror="document.title=1"><!--\n東京🙂 __DATA__'


def write_items(path, items):
    path.write_text(json.dumps({"items": items}, indent=2))
    return path


@pytest.fixture(scope="module")
def loaded(fitted, model):
    return lens.load(fitted, model, device="cpu")


@pytest.fixture(scope="module")
def gpt2(published, tmp_path_factory):
    """A real tokenizer and model, under a lens that only shifts each dimension by one."""
    path = tmp_path_factory.mktemp("gpt2") / "lens.pt"
    torch.save({"J": {3: torch.eye(768).roll(1, 0), 10: torch.eye(768).roll(1, 0)}, "n_prompts": 1}, path)
    return lens.load(path, published("openai-community/gpt2", weights=True), device="cpu")


def test_the_readout_is_the_head_on_the_mapped_residual(loaded, model):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    output = plain(torch.tensor([list(b"the cat sat")]), output_hidden_states=True)
    residual = output.hidden_states[2][0, [0, -1]]
    for logit_lens, mapped in [(False, residual @ loaded.matrices[1].T), (True, residual)]:
        reading = lens.apply(loaded, "the cat sat", layers=[1], positions=[0, -1], logit_lens=logit_lens)
        torch.testing.assert_close(reading.logits[0], plain.lm_head(plain.model.norm(mapped))[:, :257])
        torch.testing.assert_close(reading.model_logits, output.logits[0, [0, -1], :257])
    assert lens.apply(loaded, "é a").tokens == ["\\xc3", "\\xa9", " ", "a"]


def test_a_lens_is_for_its_own_model(fitted, model, other_model, tmp_path):
    with pytest.raises(UserError, match="--any-model"):
        lens.load(fitted, other_model)
    assert lens.load(fitted, other_model, any_model=True).prompts == 12
    with pytest.raises(UserError, match="has a width of 8"):
        lens.load(write_reference_lens(tmp_path / "a.pt", torch.eye(8)), model, any_model=True)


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
    lines = format_grid(grid, 40).split("\n")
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
    scores = lens.evaluate(loaded, write_items(tmp_path / "items.json", items), k=ALL_K)
    assert scores.items == 3
    assert scores.intermediates == 5
    assert scores.unscored == ["many tokens"]

    synonyms_by_item = [["1", "2", "3"], ["4"], ["56"]]  # each character is a token
    for logit_lens, actual in [(False, scores.jacobian), (True, scores.logit)]:
        expected = dict.fromkeys(ALL_K, 0)
        for item, intermediates in zip(items, synonyms_by_item, strict=True):
            logits = lens.apply(loaded, item["prompt"], logit_lens=logit_lens).logits[:, -1]
            orders = logits.argsort(descending=True).tolist()
            for synonyms in intermediates:
                best_rank = min(order.index(ord(synonym)) + 1 for order in orders for synonym in synonyms)
                for k in range(best_rank, ALL_K.stop):
                    expected[k] += 1 / len(intermediates) / len(items)
        assert actual == pytest.approx(expected)


def test_the_last_newline_is_chosen_by_a_flag_or_with_a_warning_by_the_name_poetry(loaded, tmp_path, notices):
    def evaluate(name, prompt, **options):
        path = write_items(tmp_path / name, [{"prompt": prompt, "intermediates": list("1234")}])
        return lens.evaluate(loaded, path, k=ALL_K, **options)

    poem = "roses\nare red\nviolets"
    expected = evaluate("cut.json", "roses\nare red\n")
    assert evaluate("lens-eval-poetry.json", poem, position="last-newline") == expected
    assert evaluate("lens-eval-poetry.json", poem, position="last") != expected
    assert "deprecated" not in notices()
    assert evaluate("lens-eval-poetry.json", poem) == expected
    assert "deprecated. Give --position last-newline" in notices()


@pytest.mark.hub
@pytest.mark.slow
def test_words_and_targets_follow_a_real_tokenizer(gpt2):
    forms = {gpt2.token_text(token) for token in tokens_for_words(gpt2, ["water"])}
    assert forms == {"water", " water", "Water", " Water"}
    for target, last in [("Paris", " is"), ("\t", " ")]:
        tokens = tokens_up_to_readout(gpt2, EvalItem("", "The answer is ", [], target), ReadPosition.AUTO)
        assert gpt2.token_text(tokens[-1]) == last


def test_the_commands_print_what_the_functions_return(loaded, fitted, model, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    common = [str(fitted), "--model", str(model), "--device", "cpu"]
    assert main(["lens", "show", *common, "--prompt", "the cat", "--layers", "0", "2"]) == 0
    grid = lens.show(loaded, "the cat", layers=[0, 2])
    assert capsys.readouterr().out == format_grid(grid, 80) + "\n"

    good = write_items(tmp_path / "good.json", [{"prompt": "the cat", "intermediates": ["s"]}])
    assert main(["lens", "eval", *common, "--data", str(good), "--k", "257"]) == 0
    assert capsys.readouterr().out.split()[-3:] == ["pass@257", "1.000", "1.000"]

    bad = write_items(tmp_path / "bad.json", [{"prompt": "the cat"}])
    assert main(["lens", "eval", *common, "--data", str(bad)]) == 2
    assert "item 1 has no list of words" in capsys.readouterr().err


@pytest.mark.hub
@pytest.mark.browser
@pytest.mark.slow
def test_the_page_works_offline_and_keeps_text_as_text(gpt2, browser, tmp_path):
    prompt = AWKWARD + " One, two, three,"
    grid = lens.show(gpt2, prompt, html=tmp_path / "page.html")
    page = browser.new_page()
    errors = []
    requests = []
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
    assert cell.text_content() == shown(grid.layers[10][-1]) != "·four"
    page.check("#logit")
    assert cell.text_content() == "·four"
    cell.click()
    assert page.text_content("#word") == "·four"
    (four,) = gpt2.encode(" four")
    for name in ("jacobian", "logit"):
        reading = lens.apply(gpt2, prompt, positions=[-1], logit_lens=name == "logit")
        logits = torch.cat([reading.logits[:, 0], reading.model_logits])
        expected = ((logits > logits[:, four, None]).sum(1) + 1).tolist()
        titles = page.locator(f"circle.{name} title").all_text_contents()
        assert [int(title.split()[-1]) for title in titles] == pytest.approx(expected, rel=1e-3)
    assert page.locator("td sup").count() == 3 * len(grid.tokens)
    page.click("#unpin")
    assert page.locator("td sup").count() == 0
    assert errors == []
    assert requests == [(tmp_path / "page.html").as_uri()]
