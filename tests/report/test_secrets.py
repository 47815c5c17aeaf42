import pytest

from rankwise.core import redact


@pytest.mark.parametrize(
    "line",
    ["export HF_TOKEN={}", "'api_key': '{}'", "run --password {}", "Authorization: Bearer {}", "https://me:{}@host/x"],
)
def test_a_value_that_a_line_calls_secret_is_hidden(line):
    assert "hunter22" not in redact.without(line.format("hunter22"), [])


@pytest.mark.parametrize(
    "line", ["max_tokens=1000000", "TOKENIZERS_PARALLELISM=false", "token: 5025700", "data.tokenizer=openai/gpt2"]
)
def test_words_about_tokens_are_not_secrets(line):
    assert redact.without(line, []) == line
