import re
from pathlib import Path

import pytest

from benchmarks import scoreboard
from benchmarks.report.results import Run
from tests.support import each, finish, start_python

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
}


def run_examples(page, tmp_path, downloading=False):
    examples = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    examples = [example for example in examples if ('from_pretrained("' in example) == downloading]
    assert examples
    code = f"for example in {examples!r}: exec(example, {{}})"
    output, _ = finish(start_python(code, TGEMM_TUNING_FILE=str(tmp_path / "tuning.json")))
    assert all(shown in output for shown in re.findall(r"print\(plan\)  # (.*)", PAGES[page]))


def test_the_readme_s_examples_run(tmp_path):
    run_examples("README.md", tmp_path)


@pytest.mark.pretrained
def test_the_readme_s_model_loads(tmp_path):
    run_examples("README.md", tmp_path, downloading=True)


@pytest.mark.exhaustive
@each("page", [page for page, text in PAGES.items() if "```python" in text and page != "README.md"])
def test_the_docs_examples_run(page, tmp_path):
    run_examples(page, tmp_path)


@each("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / (path or Path(page).name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace("`", "").replace(" ", "-") for heading in headings]


@each("page", ["README.md", *(f"docs/{name}.md" for name in ("performance", "model_results", "compile", "float32"))])
def test_the_tables_show_the_results_files(page):
    assert "<!-- table" in PAGES[page]
    assert scoreboard.redrawn(ROOT / page, Run.read(scoreboard.RESULTS)) == PAGES[page]


def test_the_plots_can_be_drawn(tmp_path):
    scoreboard.draw_plots(tmp_path, Run.read(scoreboard.RESULTS))
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(path.name for path in ROOT.glob("docs/*.svg"))
