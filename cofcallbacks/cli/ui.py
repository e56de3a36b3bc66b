import sys
from typing import Annotated

import typer

from cofcallbacks.cli.options import RunOrSweepPath, SegmentName, path_and_segment


def ui(
    path: RunOrSweepPath,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8777,
    segment: SegmentName = None,
) -> None:
    """Serve the panels on 127.0.0.1, following a live run."""
    from cofcallbacks.cli.opening import page_of
    from cofcallbacks.report.server import PanelServer

    path, choice = path_and_segment(path, segment)
    page_of(path, choice)  # A bad path is an error now, not in the browser.
    with PanelServer(port, lambda: page_of(path, choice)) as server:
        print(server.address, flush=True)
        print("Only this address, with its token, opens the page. Ctrl-C stops it.", file=sys.stderr)
        server.serve_forever()
