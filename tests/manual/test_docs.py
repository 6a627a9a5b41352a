import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["moving", "offload", "checkpoints", "inference"])
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    examples = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        assert "assert " in example
        exec(example, {})


@pytest.mark.quick
def test_every_link_leads_to_a_page_and_a_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            titles = [] if target.is_dir() else re.findall("(?m)^#+ (.*)", target.read_text())
            anchors = [re.sub(r"[^\w -]", "", x).replace(" ", "-").lower() for x in titles]
            assert heading in ("", *anchors), (page.name, file, heading)
