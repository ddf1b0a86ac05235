"""What the build backend says of the overlay's wheel."""

import email
import importlib.metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from helpers.oracles import run_python


def test_a_wheel_names_the_torch_that_it_is_for(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    script = (
        "import sys; sys.path.insert(0, 'overlay/build_support')\n"
        "import backend; backend.prepare_metadata_for_build_wheel(sys.argv[1])"
    )
    run_python("-c", script, tmp_path)
    metadata = email.message_from_string(next(tmp_path.glob("*/METADATA")).read_text())
    torch_version = importlib.metadata.version("torch")
    assert Version(metadata["Version"]).local.startswith(f"torch{Version(torch_version).major}.")
    assert Version(metadata["Version"]).local.endswith(Version(torch_version).local or "")
    requirements = list(map(Requirement, metadata.get_all("Requires-Dist")))
    assert requirements == [Requirement(f"torch=={torch_version}")]
