"""The Jupyter example runs in a kernel, on fewer images and steps than it is stored with."""

import re
from pathlib import Path

import nbformat
from helpers.processes import TIMEOUT_SECONDS, create_environment
from nbclient import NotebookClient

NOTEBOOK_PATH = Path(__file__).parents[2] / "examples" / "dataframe_to_classifier.ipynb"


def test_example_notebook_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK_PATH, as_version=4).cells)


def test_example_notebook_trains_classifier(tmp_path):
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source = "IMAGE_COUNT = 120\nPRETRAINING_STEPS = 2"
    environment = create_environment() | {"TMPDIR": str(tmp_path), "IPYTHONDIR": str(tmp_path / "ipython")}
    NotebookClient(notebook, timeout=TIMEOUT_SECONDS).execute(cwd=str(tmp_path), env=environment)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    displays = [output.data for output in outputs if "data" in output]
    assert max(len(display["text/plain"].splitlines()) for display in displays) < 30
    assert any("<img" in display.get("text/html", "") for display in displays)
    printed_text = "".join(output.get("text", "") for output in outputs)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", printed_text)[1]) > 50
