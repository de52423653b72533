"""Every code block, notebook and example runs, and the package keeps its shape."""

import ast
import graphlib
import re
import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from reference import run_script

import jaxobj

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    exec(compile(code_of(page), page.name, "exec"), {"__name__": "page"})


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])


def test_recipes_are_short():
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/recipes.md").read_text(), re.S | re.M
    )
    assert 0 < max(block.count("\n") for block in blocks) < 25


def test_the_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in jaxobj.__all__ if f"`{name}" not in text] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs_and_shows_its_plot(path, monkeypatch):
    def has_plot(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return any("image/png" in output.get("data", {}) for output in outputs)

    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    assert has_plot(notebook)
    assert has_plot(NotebookClient(notebook).execute())


def test_the_demo_finds_a_split(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    assert "worst perimeter < " in capsys.readouterr().out


def test_importing_starts_no_back_end_and_loads_no_extra():
    printed = run_script("""
        import sys, jax, jaxobj
        jax.config.update("jax_num_cpu_devices", 2)  # this raises once a back end has started
        extras = "llvmlite sklearn xgboost lightgbm catboost matplotlib pandas narwhals tqdm"
        print(sorted(set(extras.split()) & set(sys.modules)))
    """)
    assert printed == "[]\n"


def test_imports_point_one_way():
    allowed = {
        "_core": set(),
        "kernels": set(),
        "data": {"kernels"},
        "objectives": {"kernels", "data", "steps"},
        "losses": {"kernels", "data", "objectives"},
        "splits": {"kernels", "data"},
        "trees": {"kernels", "data", "splits"},
        "steps": {"kernels", "data", "splits", "trees"},
        "boosting": {"kernels", "data", "steps", "objectives", "losses", "splits", "trees"},
    }
    for stage, below in allowed.items():
        for path in (ROOT / "jaxobj" / stage).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text()))
            imports = [x for x in nodes if isinstance(x, ast.ImportFrom)]
            names = [f"{x.module}.{alias.name}".split(".") for x in imports for alias in x.names]
            used = {name[1] for name in names if name[0] == "jaxobj"}
            assert used <= below | {stage, "_core"}, path


def test_no_modules_import_each_other_even_lazily():
    needs = {}
    for path in (ROOT / "jaxobj").rglob("[!_]*.py"):
        nodes = [x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.ImportFrom)]
        names = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        needs[module] = names | {node.module for node in nodes}
    assert "jaxobj.boosting.storage" in list(graphlib.TopologicalSorter(needs).static_order())
