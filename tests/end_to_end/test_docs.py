"""The examples in the README and docs/ run."""

import re

import pytest

from helpers import ROOT, run_python


def examples(page, needs=""):
    blocks = re.findall(r"(?:<!-- (\w+) -->\n)?```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return "\n".join(code for mark, code in blocks if mark == needs)


def stats_after(code, folder):
    prelude = "import warnings, torch, aotmod; warnings.simplefilter('error', aotmod.EagerFallbackWarning)"
    prelude += "; torch.manual_seed(0)"  # a random model may end its text at the first token
    (folder / "example.py").write_text(f"{prelude}\n{code}")
    return run_python("import json, aotmod, example; print(json.dumps(vars(aotmod.stats())))", folder)


def test_the_readmes_first_example_takes_one_build(tmp_path):
    assert stats_after(examples("README.md"), tmp_path) == {"traces": 1, "builds": 1, "disk_hits": 0, "eager_calls": 0}


@pytest.mark.parametrize("page, eager_calls", [("guide", 0), ("training", 0), ("serving", 1)])
def test_a_page_runs(tmp_path, page, eager_calls):
    assert stats_after(examples(f"docs/{page}.md"), tmp_path)["eager_calls"] == eager_calls


@pytest.mark.parametrize("page, builds", [("training", 1), ("serving", 2)])
def test_a_recipe_for_transformers_runs(tmp_path, page, builds):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    stats = stats_after(examples(f"docs/{page}.md", "transformers"), tmp_path)
    assert (stats["builds"], stats["eager_calls"]) == (builds, 0)


def test_the_page_on_quantised_models_runs(tmp_path):
    pytest.importorskip("torchao")
    assert set(stats_after(examples("docs/quantised.md"), tmp_path).values()) == {0}


@pytest.mark.pretrained
def test_the_readmes_pretrained_model_is_saved_and_loaded_in_a_new_process(tmp_path):
    code = examples("README.md", "pretrained")
    assert stats_after(code, tmp_path)["builds"] == 2  # the model, and the layer that is timed alone
    serve = "aotmod.load('minilm.aotmod')\n" + code[: code.index("    print(")]
    assert stats_after(serve, tmp_path) == {"traces": 0, "builds": 0, "disk_hits": 0, "eager_calls": 0}


def test_every_link_leads_to_a_file():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([\w./]+)[#)]", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
