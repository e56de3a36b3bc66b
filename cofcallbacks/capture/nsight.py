"""Runs a command under Nsight Systems, and says whether that left a report."""

import shutil
import subprocess
from pathlib import Path

_OPTIONS = {
    "nsys": [],
    # At the end of a range, nsys would by default kill the command.
    "nsys-ranges": ["--capture-range=cudaProfilerApi", "--capture-range-end=repeat"],
}
PROVIDERS = tuple(_OPTIONS)


def problem() -> str | None:
    if not shutil.which("nsys"):
        return "nsys is not on PATH. Install NVIDIA Nsight Systems."
    usage = subprocess.run(["nsys", "profile", "--help"], capture_output=True, check=False).stdout
    if b"--trace" in usage and b"--discard-environment" not in usage:
        return "this nsys stores all environment variables, secrets too, in its report. Upgrade Nsight Systems."
    return None


def wrap(provider: str, folder: Path) -> list[str]:
    output = str(folder / "report").replace("%", "%%")
    options = ["--trace=cuda,nvtx", "--discard-environment=true", *_OPTIONS[provider], f"--output={output}"]
    return ["nsys", "profile", *options]


def why_no_report(provider: str, folder: Path) -> str | None:
    """nsys passes on the command's exit status, whatever became of the report."""
    reports = {report.stem for report in folder.glob("report*.nsys-rep")}
    if raw := sorted(file.name for file in folder.glob("report*.qdstrm") if file.stem not in reports):
        return (
            f"nsys could not turn its raw data into a report. The segment's launcher folder has {', '.join(raw)}; "
            f"with the same version of Nsight Systems, run: QdstrmImporter -i {raw[0]}"
        )
    if reports:
        return None
    return "nsys wrote no report" + ("; the command must call cofnsys.start() on CUDA" if _OPTIONS[provider] else "")
