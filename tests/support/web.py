"""Servers on loopback that stand in for a web site, the model hub and llama.cpp's releases."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

COMMIT = "c" * 40


class Site:
    """`answer(method, path)` gives a status, headers and a body."""

    def __init__(self, answer, tls=None):
        self.requests = requests = []
        self.authorizations = set()
        site, self.halfway = self, None  # An event that holds up large bodies.

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append((self.command, self.path))
                site.authorizations.add(self.headers.get("Authorization"))
                site.range = self.headers.get("Range")
                status, headers, body = answer(self.command, urlsplit(self.path).path)
                with suppress(OSError):
                    self.send_response(status)
                    for name, value in ({"Content-Length": len(body)} | headers).items():
                        self.send_header(name, value)
                    self.end_headers()
                    body = b"" if self.command == "HEAD" else body
                    self.wfile.write(body[: len(body) // 2])
                    if site.halfway and len(body) > 100_000:
                        site.halfway.wait(60)
                    self.wfile.write(body[len(body) // 2 :])

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = (
            f"{'https://localhost' if tls else 'http://127.0.0.1'}:{self._server.server_port}"
        )
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Hub(Site):
    def __init__(self, folder, repos):
        """`repos` maps each repository to its files' names and their local paths.

        `cuts_downloads` is an offset that no download gets past. `faults` are statuses and "cut".
        """
        super().__init__(self._answer)
        self.repos, self.claimed_size, self.cuts_downloads = repos, None, False
        self.faults, self.bytes_sent, self.revisions = [], 0, {}
        self.variables = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": folder / "hub",
            "HF_HUB_DISABLE_TELEMETRY": 1,
        }

    def _answer(self, method, path):
        if self.faults and isinstance(self.faults[0], int):
            return self.faults.pop(0), {"Retry-After": 0}, b"{}"
        repo, _, name = path.removeprefix("/api/models").strip("/").partition("/resolve/")
        repo, _, revision = repo.partition("/revision/")
        if repo not in self.repos:
            return 403, {}, b"{}"
        revision = revision or name.partition("/")[0]
        commit = revision if revision in self.revisions else COMMIT
        files = self.revisions.get(commit) or self.repos[repo]
        if not name:
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
        data = Path(files[name.partition("/")[2]]).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        first, _, last = (self.range or "0").removeprefix("bytes=").partition("-")
        data = data[int(first) : int(last) + 1 if last else None]
        headers["Content-Length"] = self.claimed_size or len(data)
        if method == "GET":
            if self.cuts_downloads:
                data = data[: max(self.cuts_downloads - int(first), 0)]
            elif self.faults and self.faults.pop(0):
                data = data[: len(data) // 2]
            self.bytes_sent += len(data)
        return 206 if self.range else 200, headers, data


class Releases(Site):
    """Answers as GitHub's API does. `faults` are used up one by one, each on its kind of path."""

    def __init__(self):
        super().__init__(self._answer)
        self.builds, self.faults, self.has_pointer, self.wrong_digest = {}, [], True, False

    def _release(self, tag, files):
        assets = [
            {
                "name": name,
                "size": len(data),
                "digest": "sha256:"
                + hashlib.sha256(b"" if self.wrong_digest else data).hexdigest(),
                "browser_download_url": f"{self.url}/download/{tag}/{name}",
            }
            for name, data in files.items()
        ]
        return {"tag_name": tag, "assets": assets}

    def _answer(self, method, path):
        fault = self.faults[0] if self.faults else None
        if fault == "rate limit":
            self.faults.pop(0)
            return 429, {"Retry-After": 0}, b"{}"
        pointer = {"nightly-tag.txt": f"{list(self.builds)[-1]}\n".encode()}
        tags = self.builds | {"v1.0.0": pointer if self.has_pointer else {}}
        match path.strip("/").split("/"):
            case ["releases"]:
                body = [self._release(tag, tags[tag]) for tag in reversed(tags)]
            case ["releases", "latest"]:
                body = self._release("v1.0.0", tags["v1.0.0"])
            case ["releases", "tags", tag] if tag in tags:
                body = self._release(tag, tags[tag])
            case ["download", tag, name]:
                start = int((self.range or "0").strip("bytes=-"))
                data, status = tags[tag][name][start:], 206 if start else 200
                if fault == "cut" and "-bin-" in name and self.faults.pop(0):
                    return status, {"Content-Length": len(data)}, data[: len(data) // 2]
                return status, {}, data
            case _:
                return 404, {}, b"{}"
        return 200, {}, json.dumps(body).encode()
