"""A server of a folder on 127.0.0.1 that speaks HTTP and enough of S3, with latency and faults on demand."""

import http.server
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

BUCKET = "bucket"


class Server(http.server.ThreadingHTTPServer):
    """`fault(handler)` may return a status, "drop", "stall" or "short"."""

    daemon_threads, request_queue_size = True, 512

    def __init__(self, folder, latency=0.0, ranges=True, lengths=True, fault=lambda handler: None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.latency, self.ranges, self.lengths = (
            Path(folder),
            latency,
            ranges,
            lengths,
        )
        self.fault, self.log, self.retry_after = fault, [], None
        self.url = f"http://127.0.0.1:{self.server_port}/{BUCKET}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def s3_options(self):
        endpoint = self.url.removesuffix(f"/{BUCKET}")
        return {
            "endpoint_url": endpoint,
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"region_name": "us-east-1"},
        }

    def take_log(self):
        """The number of GETs for files since the last call, and the bytes sent for them."""
        log, self.log = self.log, []
        return sum(method == "GET" for method, _ in log), sum(sent for _, sent in log)

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def answer(self, status, length, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        if self.server.lengths:
            self.send_header("Content-Length", length)
        else:
            self.close_connection = True
        self.end_headers()

    def text(self, status, text="", headers=()):
        self.answer(status, len(text.encode()), headers)
        if self.command == "GET":
            self.wfile.write(text.encode())

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        time.sleep(server.latency)
        name, query = (
            unquote(url.path).removeprefix(f"/{BUCKET}").lstrip("/"),
            dict(parse_qsl(url.query)),
        )
        path, fault = server.folder / name, server.fault(self)
        if isinstance(fault, int):
            self.text(
                fault, headers={"Retry-After": server.retry_after} if server.retry_after else {}
            )
        elif "list-type" in query:
            self.text(200, self.s3_listing(query.get("prefix", "")))
        elif path.is_file():
            self.send_file(path, fault)
        elif path.is_dir() and "Authorization" not in self.headers:
            links = (
                f'<a href="{quote(each.name)}{"/" * each.is_dir()}">.</a>'
                for each in path.iterdir()
            )
            self.text(200, "".join(links), {"Content-Type": "text/html"})
        else:
            self.text(404)

    do_HEAD = do_GET

    def s3_listing(self, prefix):
        folder, parts = self.server.folder, []
        for path in sorted((folder / prefix.rpartition("/")[0]).glob("*")):
            if (key := str(path.relative_to(folder))).startswith(prefix) and path.is_dir():
                parts.append(f"<CommonPrefixes><Prefix>{escape(key)}/</Prefix></CommonPrefixes>")
            elif key.startswith(prefix):
                details = f"<Size>{path.stat().st_size}</Size><ETag>{etag(path)}</ETag>"
                parts.append(f"<Contents><Key>{escape(key)}</Key>{details}</Contents>")
        return f"<ListBucketResult><KeyCount>{len(parts)}</KeyCount>{''.join(parts)}</ListBucketResult>"

    def send_file(self, path, fault):
        size, headers = path.stat().st_size, {"ETag": etag(path)}
        asked = self.server.ranges and re.fullmatch(
            r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")
        )
        start, end = (int(asked[1]), min(size, int(asked[2] or size) + 1)) if asked else (0, size)
        if asked and start >= size:
            return self.text(416)
        headers |= {"Content-Range": f"bytes {start}-{end - 1}/{size}"} if asked else {}
        count = (end - start) // (2 if fault else 1)
        self.server.log.append(entry := [self.command, 0])
        self.answer(
            206 if asked else 200, count if fault == "short" and asked else end - start, headers
        )
        if self.command == "GET":
            entry[1] = count
            with open(path, "rb") as file:
                if count:
                    self.connection.sendfile(file, start, count)
            self.close_connection |= bool(fault)
            time.sleep(3 * (fault == "stall"))
        return None


def etag(path):
    return f'"{path.stat().st_mtime_ns}"'
