"""A training in a real Jupyter kernel, which has no ipywidgets."""

import json
import sys
from pathlib import Path

import pytest
from support.commands import ROOT, python


@pytest.fixture
def cell(monkeypatch):
    """Runs code in one kernel, and gives all that the notebook would show of it."""
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    # The socket's name is relative, since its length is limited.
    manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.client()
    client.start_channels()

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=300)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return "".join(message["content"]["text"] for message in messages if message["msg_type"] == "stream")

    try:
        client.wait_for_ready(timeout=300)
        run(f"import sys\nsys.modules['ipywidgets'] = None\nsys.path.insert(0, {str(ROOT / 'tests')!r})")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_notebook_shows_the_closing_table_and_reads_the_record(cell):
    shown = cell("""
import json
from support.planted import train
from cofcallbacks import CofMem, CofTimer, load_run
_ = train("lightning", [CofTimer(), CofMem()], steps=6)
""")
    assert all(phase in shown for phase in ("forward", "backward", "optimizer"))
    assert json.loads(cell("run = load_run('.')\nprint(json.dumps(run.summary))"))["steps"] == 6
    assert cell("print(run.table('steps')['samples'].tolist())") == "[4, 4, 4, 4, 4, 4]\n"


def test_duckdb_draws_no_progress_bar_in_an_interactive_session():
    code = """
del sys.modules["__main__"].__file__  # How DuckDB tells an interactive session.
import duckdb
from cofcallbacks.analysis.database import connect
for connection in (duckdb.connect(), connect()):
    print(*connection.execute("SELECT current_setting('enable_progress_bar')").fetchone())
"""
    assert python(code).stdout == "True\nFalse\n"
