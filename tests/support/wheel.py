"""Our wheel, built and installed outside the checkout once for each test process."""

import functools
import shutil
import sys

from support.commands import ROOT, run


@functools.cache
def _site(folder):
    pip = (sys.executable, "-m", "pip", "--quiet")
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", folder, ROOT)
    run(*pip, "install", "--no-deps", "--no-index", "--target", folder / "site", *folder.glob("*.whl"))
    return folder / "site"


def install(tmp_path_factory, monkeypatch):
    """Subprocesses now import the wheel, and the examples lie in the current folder. Gives the wheel's folder."""
    site = _site(tmp_path_factory.getbasetemp() / "wheel")
    monkeypatch.setenv("PYTHONPATH", str(site))
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "README.md", ".")  # The text that grid_hf.json trains on.
    return site
