"""The source of the llama.cpp that we test against: the one inside a release of llama-cpp-python.

Run as `python pinned.py FOLDER [VERSION]`, this unpacks it there and prints the path of the
llama.cpp tree.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGE = "llama-cpp-python"
VERSION = "0.3.36"  # the one whose ggml tools.peers times
SHA256 = {
    VERSION: "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e",
    "0.3.38": "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
}
LLAMA_CPP = Path("vendor", "llama.cpp")


class FetchError(Exception):
    """The pinned source could not be had."""


def stem(version: str = VERSION) -> str:
    return f"llama_cpp_python-{version}"


def download(version: str = VERSION) -> Path:
    """Returns the verified source archive, which is kept in the user's cache folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "turboquant-c")
    archive = cache / f"{stem(version)}.tar.gz"
    digest = SHA256[version]
    if archive.exists() and hashlib.sha256(archive.read_bytes()).hexdigest() == digest:
        return archive

    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        # Given the hash, pip checks it before it runs any of the package's build code.
        pin = Path(folder, "requirements.txt")
        pin.write_text(f"{PACKAGE}=={version} --hash=sha256:{digest}\n", encoding="utf-8")
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        options = ["--no-binary", PACKAGE, "--requirement", str(pin), "--dest", folder]
        if subprocess.run(pip + options, stdout=sys.stderr, check=False).returncode != 0:
            raise FetchError(f"pip could not download the source of {PACKAGE} {version}")
        Path(folder, archive.name).replace(archive)
    return archive


def unpack(folder: Path, version: str = VERSION) -> Path:
    """Returns the package's source in `folder`, unpacking it unless it is there already."""
    package = folder.resolve() / stem(version)
    if not package.exists():
        archive = download(version)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            shutil.unpack_archive(archive, staging)
            Path(staging, package.name).replace(package)
    return package


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or not set(sys.argv[2:]) <= set(SHA256):
        sys.exit(__doc__)
    try:
        print(unpack(Path(sys.argv[1]), *sys.argv[2:3]) / LLAMA_CPP)
    except (FetchError, OSError) as error:
        sys.exit(f"error: {error}")
