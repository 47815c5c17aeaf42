import pytest
import torch

from rankwise.model.load import cast_linear_layers
from tests.lens.models import make_model


@pytest.mark.parametrize("tied", [False, True])
def test_weights_cast_once_give_the_logits_that_autocast_gives(tied):
    model = make_model("qwen3", tie_word_embeddings=tied).eval().requires_grad_(False)
    ids = torch.arange(12)[None]
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(ids).logits
        cast_linear_layers(model)
        assert torch.equal(model(ids).logits, expected)
    assert model.get_output_embeddings().weight.dtype == torch.bfloat16
    assert model.get_input_embeddings().weight.dtype == torch.float32
