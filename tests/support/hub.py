"""A Hugging Face Hub on 127.0.0.1, with the part of its API that reading takes.

As on the real one, listings come in pages, large files lie behind signed redirects to another host, and
requests are limited. `huggingface_hub` reads HF_ENDPOINT once, so the root conftest.py takes the port
before anything is imported, and the Hub starts there when a test first needs it.
"""

import hashlib
import http.server
import io
import json
import math
import os
import re
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?")
_RESOLVE = re.compile(r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_IN_GIT = (".md", ".yaml", ".py", ".gitattributes")


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class _Server(http.server.ThreadingHTTPServer):
    daemon_threads, request_queue_size = True, 512

    def __init__(self, hub, handler, descriptor=None):
        super().__init__(("127.0.0.1", 0), handler, bind_and_activate=descriptor is None)
        if descriptor is not None:
            self.socket.close()
            self.socket = socket.socket(fileno=os.dup(descriptor))
            self.server_activate()
        self.hub, self.url = hub, f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Hub:
    def __init__(self, descriptor):
        self.commits, self.branches, self.blobs, self.lock = {}, {}, {}, threading.Lock()
        self.private, self.gated = {}, {}
        """For such repositories, the token that may read them."""
        self.reset()
        self.store, self.url = _Server(self, _Store), _Server(self, _Front, descriptor).url

    def reset(self):
        self.calls = Counter()
        """Of the "api", the "resolvers" and the "store"; and those "limited" or "expired"."""
        self.page, self.signature, self.tokens_at_store = 1000, 0, []
        self._limits = {}

    def commit(self, repo, files, branch="main"):
        """On top of the branch. A content of None removes a file."""
        parent = self.branches.get((repo, branch))
        tree = self.commits.get((repo, parent), {}) | files
        tree = {
            name: content.encode() if isinstance(content, str) else content
            for name, content in sorted(tree.items())
            if content is not None
        }
        listed = [repo, parent, [(name, _blob_id(content)) for name, content in tree.items()]]
        commit = self.branches[repo, branch] = hashlib.sha1(repr(listed).encode()).hexdigest()
        self.commits[repo, commit] = tree
        return commit

    def limit(self, kind, after, seconds=1):
        """Once so many more have come, requests of this kind are refused for a while."""
        self._limits[kind] = [self.calls[kind] + after, seconds, None]

    def wait_for(self, kind):
        """Counts a request, and gives the seconds for which it is refused."""
        with self.lock:
            self.calls[kind] += 1
            limit = self._limits.get(kind)
            if limit is None or self.calls[kind] <= limit[0]:
                return 0
            limit[2] = limit[2] or time.monotonic() + limit[1]
            left = max(0, limit[2] - time.monotonic())
            self.calls["limited"] += bool(left)
            return left


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        url = urlsplit(self.path)
        self.answer(self.server.hub, url.path, dict(parse_qsl(url.query)))

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers={}):  # noqa: B006
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def content(self, data, headers):
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(200, data, headers)
        start, end = int(asked[1]), min(len(data), int(asked[2] or len(data)) + 1)
        if start >= len(data):
            return self.reply(416)
        extent = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
        return self.reply(206, data[start:end], headers | extent)


class _Store(_Handler):
    def answer(self, hub, path, query):
        hub.wait_for("store")
        hub.tokens_at_store += self.headers.get_all("Authorization", [])
        if f"Signature={hub.signature}%2F%7E" not in self.path:
            hub.wait_for("expired")
            return self.reply(403)
        return self.content(hub.blobs[path[1:]], {"ETag": '"the-stores-own"'})


class _Front(_Handler):
    def refuse(self, status, code, headers={}):  # noqa: B006
        self.reply(status, json.dumps({"error": code}).encode(), {"X-Error-Code": code} | headers)

    def answer(self, hub, path, query):
        kind = "api" if path.startswith("/api/") else "resolvers"
        if left := hub.wait_for(kind):
            return self.reply(429, b"{}", {"RateLimit": f'"{kind}";r=0;t={math.floor(left)}'})
        if found := _API.fullmatch(path):
            repo, route, revision, name = found.groups()
        elif found := _RESOLVE.fullmatch(path):
            route, (repo, revision, name) = "resolve", found.groups()
        else:
            return self.reply(404)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        revision, name = unquote(revision or "main"), unquote(name or "")
        commit = hub.branches.get((repo, revision), revision)
        if (repo, "main") not in hub.branches or hub.private.get(repo, token) != token:
            return self.refuse(404, "RepoNotFound") if token else self.reply(401)
        if route == "resolve" and name != "README.md" and hub.gated.get(repo, token) != token:
            return self.refuse(403 if token else 401, "GatedRepo")
        if (tree := hub.commits.get((repo, commit))) is None:
            return self.refuse(404, "RevisionNotFound")
        if route == "resolve":
            return self.file(hub, name, tree.get(name), {"X-Repo-Commit": commit})
        if route == "tree":
            return self.listing(hub, path, tree, name, query)
        return self.reply(200, json.dumps({"id": repo, "sha": commit}).encode())

    def file(self, hub, name, content, headers):
        if content is None:
            return self.refuse(404, "EntryNotFound", headers)
        if name.endswith(_IN_GIT):
            return self.content(content, headers | {"ETag": f'"{_blob_id(content)}"'})
        hub.blobs[digest := hashlib.sha256(content).hexdigest()] = content
        signed = f"{hub.store.url}/{digest}?Signature={hub.signature}%2F%7E"
        linked = {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(content)}
        return self.reply(302, b"", headers | linked | {"Location": signed})

    def listing(self, hub, path, tree, folder, query):
        prefix, entries = folder and f"{folder}/", {}
        for name, content in tree.items():
            if not name.startswith(prefix):
                continue
            for slash in re.finditer("/", name[len(prefix) :]):
                above = name[: len(prefix) + slash.start()]
                entries[above] = {"type": "directory", "path": above, "oid": "0" * 40, "size": 0}
            entry = {"type": "file", "path": name, "oid": _blob_id(content), "size": len(content)}
            if not name.endswith(_IN_GIT):
                digest = hashlib.sha256(content).hexdigest()
                lfs = {"oid": digest, "size": len(content), "pointerSize": 130}
                entry |= {"lfs": lfs, "oid": _blob_id(digest.encode())}
            entries[name] = entry
        if folder and not entries:
            return self.refuse(404, "EntryNotFound")
        recursive = query.get("recursive", "").lower()
        names = [n for n in entries if recursive == "true" or "/" not in n[len(prefix) :]]
        end = (start := int(query.get("cursor", 0))) + hub.page
        following = f"{hub.url}{path}?recursive={quote(recursive)}&cursor={end}"
        headers = {"Link": f'<{following}>; rel="next"'} if names[end:] else {}
        return self.reply(200, json.dumps([entries[n] for n in names[start:end]]).encode(), headers)


def parquet(columns, **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table(columns), sink := io.BytesIO(), **options)
    return sink.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def card(**fields):
    """A README. JSON is YAML too."""
    lines = "".join(f"{name}: {json.dumps(value)}\n" for name, value in fields.items())
    return f"---\n{lines}---\nAbout this dataset.\n"


@cache
def reserve():
    """Points Hugging Face's libraries at a port of this process, with a home and no token of their own."""
    import atexit
    import shutil
    import tempfile

    port = socket.socket()
    port.bind(("127.0.0.1", 0))
    home, process = tempfile.mkdtemp(prefix="hf-home-"), os.getpid()
    atexit.register(lambda: os.getpid() == process and shutil.rmtree(home, ignore_errors=True))
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        del os.environ[name]
    os.environ.update(
        HF_ENDPOINT=f"http://127.0.0.1:{port.getsockname()[1]}",
        HF_HOME=home,
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_XET="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",  # `datasets` would tell a host of its own.
    )
    return port


@cache
def the_hub():
    """With `org/web`, which the docs' examples and the recorded states read. Never change that."""
    hub = Hub(reserve().fileno())
    files = {
        f"{language}/train-{shard}.jsonl": jsonl(
            {"text": f"Page {n} in {language}", "n": n} for n in range(60 * shard, 60 * shard + 60)
        )
        for language in ("en", "fr")
        for shard in range(4)
    }
    configs = [{"config_name": name, "data_files": f"{name}/*"} for name in ("en", "fr")]
    hub.commit("org/web", files | {"README.md": card(configs=configs)})
    return hub
