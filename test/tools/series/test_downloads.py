"""The pool and the snapshot archive, both on a local server."""

import hashlib
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from batchrules_tools.common import ROOT, Refusal
from batchrules_tools.series.config import Archive, Pin
from batchrules_tools.series.downloads import download

pytestmark = pytest.mark.skipif(not shutil.which("apt-get"), reason="not Debian")
CONTENT = b"the source"
SHA1 = hashlib.sha1(CONTENT).hexdigest()
ARCHIVE = Archive("main/t/torch.tar.xz", hashlib.sha256(CONTENT).hexdigest(), sha1=SHA1)
POOL, SNAPSHOT = f"/debian/pool/{ARCHIVE.pool}", f"/file/{SHA1}"


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Its `files` are bytes by path, or a path to redirect to. It notes what was `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            found = server.files.get(self.path, b"")
            moved = isinstance(found, str)
            self.send_response(302 if moved else 200 if found else 404)
            if moved:
                self.send_header("Location", address + found)
            self.send_header("Content-Length", 0 if moved else len(found))
            self.end_headers()
            self.wfile.write(b"" if moved else found)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, address = {}, [], f"http://127.0.0.1:{server.server_port}"
        (direct := tmp_path / "apt.conf").write_text('Acquire::http::Proxy::127.0.0.1 "DIRECT";')
        monkeypatch.setenv("APT_CONFIG", str(direct))
        monkeypatch.setenv("TORCH_BATCHRULES_MIRROR", f"{address}/debian/")
        monkeypatch.setenv("TORCH_BATCHRULES_SNAPSHOTS", address)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_pool_comes_first_and_is_asked_once(server, tmp_path):
    server.files = {POOL: CONTENT, SNAPSHOT: CONTENT}
    for _ in range(2):
        assert download(ARCHIVE, tmp_path).read_bytes() == CONTENT
    assert server.asked == [POOL]


@pytest.mark.parametrize("in_the_pool", [b"", b"another upload"], ids=["dropped", "replaced"])
def test_the_snapshot_archive_has_what_the_pool_has_lost(server, tmp_path, in_the_pool):
    server.files = {POOL: in_the_pool, SNAPSHOT: "/stored", "/stored": CONTENT}
    assert download(ARCHIVE, tmp_path).read_bytes() == CONTENT
    assert server.asked == [POOL, SNAPSHOT, "/stored"]


def test_a_snapshot_is_verified_too(server, tmp_path):
    server.files = {SNAPSHOT: b"tampered"}
    with pytest.raises(Refusal, match=rf"(?s){POOL}.*404.*{SNAPSHOT} has SHA-256"):
        download(ARCHIVE, tmp_path)
    assert [path.suffix for path in (tmp_path / "downloads").iterdir()] == [".lock"]


def test_a_pin_without_the_hash_is_told_of_it(server, tmp_path):
    with pytest.raises(Refusal, match=r"With its sha1 in pin\.toml"):
        download(replace(ARCHIVE, sha1=""), tmp_path)
    assert server.asked == [POOL]


def test_our_pin_has_every_hash():
    pin = Pin.load(ROOT)
    assert {len(archive.sha1) for archive in (pin.source, *pin.submodules, pin.torchvision)} == {40}
