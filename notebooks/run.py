"""Execute the notebooks with this Python, and stop at the first cell that fails.

Set BQR_QUICK=1 for fewer draws, and BQR_DATA to a folder with lidar.dat to avoid its download.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbformat import NotebookNode

FOLDER = Path(__file__).resolve().parent
CELL_TIMEOUT_SECONDS = 900
BQR_WARNING = re.compile(r"\b(?:Bqr|Convergence)Warning: .*\n")
LOCAL_FOLDERS = (sys.prefix, sys.base_prefix, FOLDER.parent, Path.home(), tempfile.gettempdir())
LINE_WITH_PATH = re.compile(
    "|".join(f"^.*{re.escape(f'{folder}{os.sep}')}.*\n?" for folder in LOCAL_FOLDERS), re.MULTILINE
)


def execute(path: Path) -> NotebookNode:
    """Run a notebook in a fresh kernel, and return it with its output."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook, timeout=CELL_TIMEOUT_SECONDS, record_timing=False, coalesce_streams=True
    )
    # With no folders to search, "python3" is this interpreter and not a kernel the user installed.
    client.create_kernel_manager().kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
    return client.execute(cleanup_kc=True)


def tidy(notebook: NotebookNode) -> None:
    """Remove progress bars, logs and whatever describes the machine. bqr's warnings stay."""
    notebook.metadata = {
        "kernelspec": notebook.metadata.kernelspec,
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        for output in cell.outputs:
            if output.output_type == "stream":
                if output.name == "stderr":
                    output.text = "".join(BQR_WARNING.findall(output.text))
                output.text = LINE_WITH_PATH.sub("", output.text)
            elif "text/plain" in output.data:
                output.data["text/plain"] = LINE_WITH_PATH.sub("", output.data["text/plain"])
        cell.outputs = [output for output in cell.outputs if output.get("text") != ""]


def main() -> None:
    """Run the notebooks that the command line names, or all of them."""
    paths = {path.stem: path for path in sorted(FOLDER.glob("*.ipynb"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(paths)}")
    parser.add_argument("--save", action="store_true", help="store the output in the notebooks")
    arguments = parser.parse_args()
    names = [Path(name).stem for name in arguments.names] or list(paths)
    if unknown := [name for name in names if name not in paths]:
        parser.error(f"no notebook is called {', '.join(unknown)}; choose from {', '.join(paths)}")
    if arguments.save and os.environ.get("BQR_QUICK") == "1":
        parser.error("--save would store the output of shortened runs; unset BQR_QUICK")

    for name in names:
        start = time.perf_counter()
        notebook = execute(paths[name])
        if arguments.save:
            tidy(notebook)
            nbformat.write(notebook, paths[name])
        print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
