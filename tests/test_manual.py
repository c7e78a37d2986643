"""The notebooks, and the Python examples of the README and the docs, run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE.search(page.read_text(encoding="utf-8"))
]

pytestmark = pytest.mark.manual


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_in_order(page, tmp_path):
    code = "\n".join(EXAMPLE.findall(page.read_text(encoding="utf-8")))
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_on_the_embedded_data(path, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("DEAP_NETS_QUICK", "1")
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=120).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
