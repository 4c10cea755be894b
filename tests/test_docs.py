"""The examples in the README and docs/ run."""

import re

import pytest

from helpers import TESTS, run_python

ROOT = TESTS.parent


def examples(page, pretrained=False):
    blocks = re.findall(r"(<!-- pretrained -->\n)?```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return "\n".join(code for mark, code in blocks if bool(mark) == pretrained)


def stats_after(code, folder):
    prelude = "import warnings, aotmod; warnings.simplefilter('error', aotmod.EagerFallbackWarning)"
    (folder / "example.py").write_text(f"{prelude}\n{code}")
    return run_python("import json, aotmod, example; print(json.dumps(vars(aotmod.stats())))", folder)


def test_the_readmes_first_example_takes_one_build(tmp_path):
    assert stats_after(examples("README.md"), tmp_path) == {"traces": 1, "builds": 1, "disk_hits": 0, "eager_calls": 0}


def test_the_guide_runs(tmp_path):
    assert stats_after(examples("docs/guide.md"), tmp_path)["eager_calls"] == 0
    assert (tmp_path / "model.aotmod").exists()


@pytest.mark.pretrained
def test_the_readmes_pretrained_model_is_saved_and_loaded_in_a_new_process(tmp_path):
    code = examples("README.md", pretrained=True)
    assert stats_after(code, tmp_path)["builds"] == 2  # the model, and the layer that is timed alone
    serve = "aotmod.load('minilm.aotmod')\n" + code[: code.index("    print(")]
    assert stats_after(serve, tmp_path) == {"traces": 0, "builds": 0, "disk_hits": 0, "eager_calls": 0}


def test_every_link_leads_to_a_file():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([\w./]+)[#)]", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
