import pytest
import torch

import aotmod
from helpers import close, counts

pytestmark = pytest.mark.pretrained
transformers = pytest.importorskip("transformers")


@torch.no_grad()
def test_minilm_matches_eager_on_one_build():
    name = "sentence-transformers/all-MiniLM-L12-v2"
    model = transformers.AutoModel.from_pretrained(name).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        ["A short one.", "And a rather longer one."], padding=True, return_tensors="pt"
    )
    wanted = model(**inputs).last_hidden_state
    close(aotmod.compile_layers(model, strict=True)(**inputs).last_hidden_state, wanted)
    assert counts() == (1, 1)


@pytest.mark.parametrize(
    "name, auto, most_builds",
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", 3),
        ("openai-community/gpt2", "AutoModelForCausalLM", 3),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", 10),
    ],
)
def test_greedy_tokens_match_eager(name, auto, most_builds):
    model = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        "translate English to German: The house is old.", return_tensors="pt"
    )
    options = {**inputs, "max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False}
    wanted = model.generate(**options)
    assert torch.equal(aotmod.compile_layers(model, strict=True).generate(**options), wanted)
    assert 0 < counts()[1] <= most_builds
