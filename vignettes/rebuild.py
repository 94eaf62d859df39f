"""Run every vignette and store its output in place."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

VIGNETTES = sorted(Path(__file__).parent.glob("*.ipynb"))


def run_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, kernel_name="python3", record_timing=False).execute()
    return notebook


if __name__ == "__main__":
    for path in VIGNETTES:
        nbformat.write(run_notebook(path), path)
        print(f"Rebuilt {path.name}")
