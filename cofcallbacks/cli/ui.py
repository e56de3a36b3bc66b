import signal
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
    from cofcallbacks.cli.opening import followed_page
    from cofcallbacks.report.server import PanelServer

    # Exiting in order removes the temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with PanelServer(port, followed_page(*path_and_segment(path, segment))) as server:
        print(server.address, flush=True)
        print("Only this address, with its token, opens the page. Ctrl-C stops it.", file=sys.stderr)
        server.serve_forever()
