"""Objects in memory, served on 127.0.0.1 as a web server, S3 and Google Cloud Storage serve them."""

import gzip
import json
import re
from itertools import count
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from support.server import BUCKET, Handler, Server

SCHEMES = ["http", "s3", "gs"]


class Stored(NamedTuple):
    data: bytes
    generation: int
    encoding: str | None


class Bucket(Server):
    """`fault(handler)` may return a status, S3's code for the error, and further headers."""

    def __init__(self):
        super().__init__(".")
        self.RequestHandlerClass = BucketHandler
        self.objects, self.requests, self._generations = {}, [], count(1)
        self.page_size, self.transcodes = 1000, False
        self.listed_etag = '"{}"'.format
        self.validators = lambda method, generation: {"ETag": f'"{generation}"'}

    def put(self, name, data, encoding=None):
        self.objects[name] = Stored(data, next(self._generations), encoding)

    def source(self, constructor, scheme, name, **arguments):
        if scheme == "http":
            return constructor(f"{self.url}/{name}", **arguments)
        options = self.s3_options
        if scheme == "gs":
            options = {"token": "anon", "project": "none", "endpoint_url": options["endpoint_url"]}
        return constructor(f"{scheme}://{BUCKET}/{name}", storage_options=options, **arguments)


class BucketHandler(Handler):
    def send(self, status, data=b"", headers=()):
        self.answer(status, len(data), headers)
        if self.command == "GET":
            self.wfile.write(data)

    def do_GET(self):
        bucket, url = self.server, urlsplit(self.path)
        bucket.requests.append((self.command, self.path))
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        name = re.sub(rf"^(/download)?(/storage/v1/b)?/{BUCKET}(/o\b)?/?", "", path)
        if fault := bucket.fault(self):
            status, code, *headers = fault
            self.send(status, f"<Error><Code>{code}</Code></Error>".encode(), *headers)
        elif "list-type" in query:
            self.send(200, self.s3_page(query).encode())
        elif path.startswith("/storage") and not name:
            files, folders = self.below(query.get("prefix", ""))
            page = {"items": list(map(self.resource, files)), "prefixes": folders}
            self.send(200, json.dumps({"kind": "storage#objects", **page}).encode())
        elif name not in bucket.objects:
            self.send(404)
        elif path.startswith("/storage"):
            self.send(200, json.dumps(self.resource(name)).encode())
        else:
            self.send_object(*bucket.objects[name])

    do_HEAD = do_GET

    def below(self, prefix):
        rests = [name[len(prefix) :] for name in self.server.objects if name.startswith(prefix)]
        folders = {prefix + rest.partition("/")[0] + "/" for rest in rests if "/" in rest}
        return sorted(prefix + rest for rest in rests if "/" not in rest), sorted(folders)

    def resource(self, name):
        """Google's ETag also changes with the metadata, so this one is never the same."""
        data, generation, encoding = self.server.objects[name]
        fields = {"bucket": BUCKET, "name": name, "size": str(len(data))}
        fields |= {"generation": str(generation), "etag": str(len(self.server.requests))}
        return fields | ({"contentEncoding": encoding} if encoding else {})

    def s3_page(self, query):
        bucket, (files, folders) = self.server, self.below(query.get("prefix", ""))
        items = [
            f"<Contents><Key>{name}</Key><Size>{len(bucket.objects[name].data)}</Size>"
            f"<ETag>{bucket.listed_etag(bucket.objects[name].generation)}</ETag></Contents>"
            for name in files
        ]
        items += [f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>" for name in folders]
        start = int(query.get("continuation-token", 0))
        text = "".join(items[start : (stop := start + bucket.page_size)])
        if stop < len(items):
            text += "<IsTruncated>true</IsTruncated>"
            text += f"<NextContinuationToken>{stop}</NextContinuationToken>"
        return f"<ListBucketResult>{text}</ListBucketResult>"

    def send_object(self, data, generation, encoding):
        headers = self.server.validators(self.command, generation)
        if encoding and self.server.transcodes:
            headers |= {"x-goog-stored-content-encoding": encoding}
            if "gzip" not in self.headers.get("Accept-Encoding", ""):
                return self.send(200, gzip.decompress(data), headers)
        headers |= {"Content-Encoding": encoding} if encoding else {}
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.send(200, data, headers)
        start, end = int(asked[1]), min(len(data), int(asked[2] or len(data)) + 1)
        if start >= len(data):
            return self.send(416)
        headers |= {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
        return self.send(206, data[start:end], headers)
