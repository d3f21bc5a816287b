"""`hf:` models come from a hub on loopback, which holds the tiny repositories."""

import hashlib
import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import repositories
from safetensors.numpy import load_file, save_file

CASES = repositories.cases()
COMMIT = "c0ffee" * 6 + "0123"
PROMPT = ["--raw", "--prompt", "The shrew", "--temperature", "0", "--max-tokens", "4", "--json"]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/")
        folder, is_listing = self.server.folder / parts[1], self.path.startswith("/api/")
        if not folder.is_dir():
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if is_listing:
            files = [{"rfilename": it.name} for it in folder.iterdir()]
            listing = {"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": files}
            return self.answer(200, json.dumps(listing).encode(), {})
        if parts[1] == "gated" and self.headers["Authorization"] != "Bearer hf_key":
            return self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        body = (folder / parts[4]).read_bytes()
        self.server.sent += [parts[4]] * (self.command == "GET")
        tag = f'"{hashlib.sha256(body).hexdigest()}"'
        self.answer(200, body, {"X-Repo-Commit": COMMIT, "ETag": tag})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(shrew, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.sent = tmp_path / "hub", []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    clean = {name: it for name, it in os.environ.items() if not name.startswith(("HF_", "HUGG"))}
    own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "*"}

    def infer(model, status=0, flags=PROMPT, **settings):
        environment = clean | own | {"HF_HOME": str(tmp_path / "home")} | settings
        command = [shrew, "infer", model, *flags]
        ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ran.returncode == status, ran.stderr
        return ran.stderr if status else json.loads(ran.stdout)

    server.infer = infer
    yield server
    server.shutdown()
    server.server_close()


def test_only_what_is_needed_is_downloaded_and_only_once(hub, tmp_path):
    folder = repositories.write(CASES["llama"], hub.folder / "tiny")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    expected = hub.infer(folder)["tokens"]
    assert "HF_HUB_OFFLINE" in hub.infer("hf:me/tiny", 1, HF_HUB_OFFLINE="1")
    assert hub.infer("hf:me/tiny")["tokens"] == hub.infer("hf:me/tiny")["tokens"] == expected
    assert sorted(hub.sent) == sorted(set(os.listdir(folder)) - {"pytorch_model.bin"})
    assert (tmp_path / f"home/hub/models--me--tiny/snapshots/{COMMIT}/config.json").is_file()
    assert hub.infer("hf:me/tiny", HF_HUB_OFFLINE="1")["tokens"] == expected
    folder.rename(hub.folder / "gone")
    assert "the copy in the cache" in hub.infer("hf:me/tiny")["warnings"][0]


def test_shards_are_one_model(hub):
    folder = repositories.write(CASES["mistral"], hub.folder / "tiny")
    expected, tensors = hub.infer(folder)["tokens"], load_file(folder / "model.safetensors")
    places = {
        name: f"model-0000{at % 2 + 1}-of-00002.safetensors" for at, name in enumerate(tensors)
    }
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert hub.infer("hf:me/tiny")["tokens"] == expected


def test_refusals_are_plain(hub):
    assert "not found" in hub.infer("hf:me/missing", 1)
    repositories.write(CASES["llama"], hub.folder / "gated")
    assert "it is gated" in hub.infer("hf:me/gated", 1)
    hub.infer("hf:me/gated", HF_TOKEN="hf_key")
    hub.sent.clear()
    odd = repositories.write(CASES["llama"], hub.folder / "odd")
    (odd / "config.json").write_text('{"model_type": "mamba"}')
    assert "mamba" in hub.infer("hf:me/odd", 1) and hub.sent == ["config.json"]


def test_a_cache_that_may_lack_the_pooling_is_not_trusted(hub, tmp_path):
    offline = {"flags": ["--text", "worms", "--json"], "HF_HUB_OFFLINE": "1"}
    folder = repositories.write(CASES["mean"], hub.folder / "tiny")
    (folder / "modules.json").unlink()
    expected = hub.infer("hf:me/tiny", flags=offline["flags"])
    assert hub.infer("hf:me/tiny", **offline) == expected
    (tmp_path / f"home/hub/models--me--tiny/.no_exist/{COMMIT}/modules.json").unlink()
    assert "does not have all of it" in hub.infer("hf:me/tiny", 1, **offline)


def test_a_repository_may_bring_its_family(hub):
    folder = repositories.write(CASES["gpt2"], hub.folder / "tiny")
    expected, config = hub.infer(folder)["tokens"], folder / "config.json"
    config.write_text(config.read_text().replace('"gpt2"', '"mine"'))
    shutil.copy(Path(__file__).parents[2] / "assets/families/gpt2.sw", folder / "model.sw")
    assert hub.infer("hf:me/tiny")["tokens"] == expected
