"""Builds torchvision against a wheel of build_patched.sh.

PyPI's cannot load beside one: it has another C++ ABI, and links PyTorch's CUDA libraries.
"""

import argparse
import os
import tempfile
from pathlib import Path

from ..common import (
    ROOT,
    Refusal,
    cache_folder,
    capture,
    cores,
    locked,
    read_text,
    run,
    say,
    sha256_of,
)
from ..common.debian import install_packages
from ..common.venvs import clean_environment, ensure_venv, pip_install, requirements
from ..series.config import Pin
from ..series.downloads import download
from .progress import run_logged
from .wheel import publish

_CODECS = ["libjpeg-dev", "libpng-dev", "libwebp-dev"]
_SELF_TEST = """
import torch, torchvision
from torchvision import io
boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]])
assert torchvision.ops.nms(boxes, torch.tensor([3.0, 2, 1]), 0.5).tolist() == [0, 2]
image = torch.randint(256, (3, 8, 8), dtype=torch.uint8)
assert io.decode_image(io.encode_png(image)).equal(image)
assert io.decode_image(io.encode_jpeg(image)).shape == image.shape
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/build_torchvision.sh", description=__doc__)
    add = parser.add_argument
    add("wheel", type=Path, metavar="WHEEL", help="the torch to build against")
    add("--out", type=Path, metavar="DIR", default=ROOT / "dist", help="the wheel's folder (dist/)")
    args, pin, cache = parser.parse_args(), Pin.load(ROOT), cache_folder()
    if not args.wheel.is_file() or not args.wheel.match("torch-*.whl"):
        raise Refusal(f"{args.wheel} is not a wheel of torch")
    if not pin.torchvision:
        raise Refusal("pin.toml names no source archive under [torchvision]")
    archive, log = download(pin.torchvision, cache), cache / "torchvision.log"
    install_packages(["g++", *_CODECS])
    with locked(log) as lock, tempfile.TemporaryDirectory(dir=cache) as name:
        venv, tree, out = (Path(name, part) for part in ("venv", "source", "wheel"))
        python = ensure_venv(venv, [str(args.wheel.resolve()), *requirements("torchvision")])
        tree.mkdir()
        capture(["tar", "--extract", "--no-same-owner", "--strip=1", "-f", archive, "-C", tree])
        release = read_text(tree / "version.txt").strip().partition("a")[0]
        env = clean_environment() | {
            "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "MAX_JOBS": str(cores()),
            "BUILD_VERSION": f"{release}+batchrules",
            "PYTORCH_VERSION": pin.version,
            "TORCHVISION_USE_FFMPEG": "0",
        }
        say("Compiling")
        log.unlink(missing_ok=True)
        build = ["-m", "build", "--wheel", "--no-isolation", "--skip-dependency-check"]
        run_logged([python, *build, "--outdir", out], tree, env, log, lock)
        pip_install(venv, built := next(out.glob("*.whl")))
        run([python, "-I", "-c", _SELF_TEST], env=env)
        record: dict[str, object] = {"torch": args.wheel.name, "wheel_sha256": sha256_of(built)}
        say(f"Built {publish(built, args.out.resolve(), record)}")
