"""A stand-in for the Hub, on this machine's loopback address."""

import contextlib
import functools
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

import huggingface_hub


class _Handler(http.server.BaseHTTPRequestHandler):
    """Lists and serves `server.revisions`, for a repository of any name."""

    def do_GET(self):
        parts = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path).split("/")[1:]
        is_listing = parts[0] == "api"
        revision, *name = parts[5:] if is_listing else parts[3:]
        files, name = self.server.revisions.get(revision), "/".join(name)
        if files is None:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if is_listing:
            entries = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
            return self.reply(200, json.dumps(entries).encode(), {})
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if (data := files.get(name)) is None:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit_of(revision)})
        headers = {"X-Repo-Commit": commit_of(revision), "ETag": hashlib.sha1(data).hexdigest()}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply_to_range(name, data, int(asked[1]), min(int(asked[2]) + 1, len(data)), headers)
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.reply(200, data, headers)

    do_HEAD = do_GET

    def reply_to_range(self, name, data, start, end, headers):
        self.server.ranges.append((name, end - start))
        if self.server.range_status != 206:
            return self.reply(self.server.range_status, data, headers)
        return self.reply(206, data[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"})

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # A client may have had enough.
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def commit_of(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


@contextlib.contextmanager
def mock_hub(revisions, cache, monkeypatch):
    """Gives the server. It notes whole `downloads` and `ranges`, and may be given a `token` or a `range_status`."""
    with http.server.HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.revisions, server.downloads, server.ranges = revisions, [], []
        server.token, server.range_status = None, 206
        client = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub, "list_repo_files", client.list_repo_files)
        for name in ("hf_hub_download", "hf_hub_url"):
            function = functools.partial(getattr(huggingface_hub, name), endpoint=client.endpoint)
            monkeypatch.setattr(huggingface_hub, name, function)
        for name, value in {"CACHE": str(cache), "OFFLINE": False, "DISABLE_IMPLICIT_TOKEN": True}.items():
            monkeypatch.setattr(huggingface_hub.constants, f"HF_HUB_{name}", value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
