"""How a CI job gets this very version of the suite. It is not on PyPI, where its name may be a stranger's."""

import importlib.metadata
import json
import tempfile
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

from wheel.wheelfile import WheelFile

from conformance import cases
from conformance.errors import UsageError
from conformance.version import VERSION

_DISTRIBUTION = "amp-conformance"
_PLUGIN = "amp_conformance_plugin.py"


def git_requirement() -> str | None:
    """The commit that it was installed from, if a CI job could fetch that without credentials."""
    origin = json.loads(_distribution().read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if origin.get("vcs_info", {}).get("vcs") != "git" or url.scheme != "https" or "@" in url.netloc:
        return None
    return f"{_DISTRIBUTION} @ git+{url.geturl()}@{origin['vcs_info']['commit_id']}"


def own_wheel() -> tuple[str, bytes]:
    """The installed files as a wheel again, with its file name."""
    stem, installed = f"amp_conformance-{VERSION}", _distribution()
    files = {"conformance/cases/matrix.yaml": cases.DEFAULT_MATRIX.read_bytes()}
    files[_PLUGIN] = (Path(__file__).parents[2] / _PLUGIN).read_bytes()
    for folder, prefix in ((Path(__file__).parents[1], "conformance"), (cases.FOLDER, "conformance/cases")):
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts and path.name != "conftest.py":
                files[f"{prefix}/{path.relative_to(folder)}"] = path.read_bytes()
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    with tempfile.TemporaryDirectory() as scratch:
        with WheelFile(path := Path(scratch, f"{stem}-py3-none-any.whl"), "w") as wheel:
            for name, content in files.items():
                wheel.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return path.name, path.read_bytes()


def _distribution() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(_DISTRIBUTION)
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(f"init needs {_DISTRIBUTION} installed with pip, to tell CI how to install it") from None
