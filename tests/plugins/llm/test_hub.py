"""Models by name, through the hub's own client, from a stand-in server on loopback."""

import errno
import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http

import kernport as kp
from kernport_llm import Model
from tests.plugins.llm.tiny import Tiny

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    """Serves the files in `server.folder` as "owner/tiny", or `server.failure`."""

    def do_HEAD(self):
        status, headers, body = self.answer(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def answer(self, path):
        files = {each.name: each.read_bytes() for each in self.server.folder.iterdir()}
        where, status, headers = self.server.failure
        if status and where in path:
            return status, headers, b""
        if "/owner/tiny/" not in f"{path}/":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            about = {"id": "owner/tiny", "sha": COMMIT, "siblings": siblings}
            return 200, {}, json.dumps(about).encode()
        if (data := files.get(path.rpartition("/")[2])) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        return 200, {"X-Repo-Commit": COMMIT, "ETag": digest(data)}, data

    def log_message(self, *arguments):
        """Tests look at what reaches standard error."""


class Terminal(io.StringIO):
    def isatty(self):
        return True


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.failure = Tiny().write_folder(tmp_path / "hub", shards=2), ("", 0, {})
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        clock = vars(_http.time) | {"sleep": lambda seconds: None}
        monkeypatch.setattr(_http, "time", SimpleNamespace(**clock))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def cached(tmp_path):
    return {path.name for path in tmp_path.glob(f"cache/*/snapshots/{COMMIT}/*")}


def test_a_hub_name_fetches_only_what_is_needed(hub, model, tmp_path):
    needed = {path.name for path in hub.folder.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "trainer_state.json"):
        (hub.folder / name).touch()
    assert Model.load("owner/tiny").tokenize("hello") == model.tokenize("hello")
    assert cached(tmp_path) == needed


def test_an_unsupported_model_is_refused_before_its_weights_arrive(hub, tmp_path):
    Tiny().write_folder(hub.folder, config={"model_type": "gemma"})
    with pytest.raises(kp.Unsupported, match="gemma"):
        Model.load("owner/tiny")
    assert cached(tmp_path) == {"config.json"}


@pytest.mark.parametrize("source", ["owner/tiny", "owner/tiny:tiny.gguf"])
def test_a_download_shows_progress_and_a_cached_model_nothing(hub, monkeypatch, source):
    Tiny().write_gguf(hub.folder / "tiny.gguf")
    shown = []
    for _ in range(2):
        monkeypatch.setattr("sys.stderr", screen := Terminal())
        Model.load(source)
        shown.append(screen.getvalue())
    assert "B/s" in shown[0]
    assert shown[1] == ""


@pytest.mark.parametrize(
    ("source", "where"),
    [("owner/tiny", ""), ("owner/tiny", ".safetensors"), ("owner/tiny:tiny.gguf", "")],
)
@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "gated: ask for access at .*/owner/tiny"),
        (403, {"X-Error-Code": "GatedRepo"}, "gated"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "token was not"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "has been disabled"),
        (403, {"X-Error-Message": "Not from here"}, "forbidden.*Not from here"),
        (404, {}, "no such model"),
        (429, {}, "too many requests"),
        (503, {}, "server failed"),
    ],
)
def test_a_refusal_is_named(hub, source, where, status, headers, message):
    hub.failure = where, status, headers
    with pytest.raises(kp.FileError, match=message) as caught:
        Model.load(source)
    assert f"HTTP {status}" in str(caught.value)
    assert "connection" not in str(caught.value)


@pytest.mark.parametrize("status", [429, 503])
def test_the_cache_serves_while_the_hub_fails_but_only_a_whole_model(hub, tmp_path, status):
    expected = Model.load("owner/tiny").tokenize("hello")
    hub.failure = "", status, {}
    assert Model.load("owner/tiny").tokenize("hello") == expected
    next(tmp_path.glob("cache/*/snapshots/*/generation_config.json")).unlink()
    with pytest.raises(kp.FileError, match=f"HTTP {status}"):
        Model.load("owner/tiny")


def test_a_connection_that_breaks(hub, monkeypatch):
    monkeypatch.setattr(Handler, "do_HEAD", lambda handler: b"")
    with pytest.raises(kp.FileError, match=f"connection to .*:{hub.server_port} failed"):
        Model.load("owner/tiny")


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("code", "message"), [(errno.ENOSPC, "no room left"), (errno.EACCES, "cannot be written")]
)
def test_a_cache_that_cannot_take_the_files(monkeypatch, code, message):
    def write(*arguments, **options):
        raise OSError(code, "failed")

    monkeypatch.setattr(file_download, "http_get", write)
    with pytest.raises(kp.FileError, match=f"{message}.*HF_HOME"):
        Model.load("owner/tiny")


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("owner/tiny", "config.json"),
        ("owner/tiny:typo.gguf", "typo.gguf"),
        ("owner/tiny:b-00001-of-00002.gguf", "b-00002-of-00002.gguf"),
    ],
)
def test_a_file_that_the_hub_lacks_gets_a_list_of_those_it_has(hub, source, missing):
    (hub.folder / "config.json").unlink()
    for name in ("a.gguf", "b-00001-of-00002.gguf"):
        (hub.folder / name).write_text(name)
    with pytest.raises(kp.FileError, match=f"has no {missing};.*: a.gguf, b-00001-of-00002.gguf$"):
        Model.load(source)


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("owner/typo", "owner/typo is not a file or folder.*no such model"),
        ("typo", "no file or folder.*owner/name"),
        ("https://example.com/owner/tiny", "at https://example.*owner/name"),
        ("models/typo.gguf", "no file or folder"),
        ("./owner/tiny", "no file or folder"),
        ("hub/typo", "no file or folder"),
        (".", "has no config.json"),
    ],
)
def test_a_source_that_is_not_there(source, message):
    with pytest.raises(kp.FileError, match=message):
        Model.load(source)
