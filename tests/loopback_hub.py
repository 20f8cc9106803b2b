"""Enough of the Hub's API, on loopback, for the real client to create, commit to and download from repositories."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN, READ_TOKEN = "hf_loopback_token", "hf_loopback_read_token"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.broken = {}, {}, False
        self.downloads = []
        self.busy = {}
        """A status that the next request whose path holds the key gets, once."""
        self.busy_headers = {"Retry-After": 0}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, repo, files):
        sha = hashlib.sha1(repr((repo, len(self.repos[repo]["commits"]))).encode()).hexdigest()
        self.repos[repo]["commits"][sha] = files
        return sha

    def create(self, repo, private):
        self.repos[repo] = {"private": private, "commits": {}}
        self.commit(repo, {})

    def resolve(self, repo, revision=None):
        commits = self.repos[repo]["commits"]
        sha = list(commits)[-1] if revision in (None, "main") else revision
        return sha, commits[sha]

    def files(self, repo):
        return self.resolve(repo)[1]


class Handler(BaseHTTPRequestHandler):
    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, repo = unquote(urlsplit(self.path).path), r"([\w-]+/[\w-]+)"
        if part := next((part for part in self.server.busy if part in path), None):
            return self.send({"error": "Busy"}, self.server.busy.pop(part), self.server.busy_headers)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if (self.command == "POST" or path.endswith("/write")) and token != TOKEN:
            return self.send({"error": "Not allowed"}, 403 if token == READ_TOKEN else 401)
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": lambda: self.send({}),
            f"/api/models/{repo}/auth-check/write": lambda _: self.send({}),
            f"/api/models/{repo}/preupload/main": self.preupload,
            f"/api/models/{repo}/commit/main": self.commit,
            f"/api/(?:models|datasets)/{repo}/tree/([^/]+)/?(.*)": self.tree,
            f"/api/datasets/{repo}/paths-info/(.+)": self.paths,
            f"/api/(?:models|datasets)/{repo}(?:/revision/(.+))?": self.info,
            f"/{repo}.git/info/lfs/objects/batch": self.batch,
            "/blobs/(.+)": self.put,
            f"(?:/datasets)?/{repo}/resolve/([^/]+)/(.+)": self.download,
        }
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, path):
                try:
                    return answer(*match.groups())
                except KeyError:
                    break
        self.send({"error": "Not found"}, 404, {"X-Error-Code": "EntryNotFound"})

    do_GET = do_HEAD = do_POST = do_PUT = route

    def log_message(self, *_):
        pass

    def send(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def create(self):
        asked = json.loads(self.body)
        repo = f"{asked['organization']}/{asked['name']}"
        exists = repo in self.server.repos
        if not exists:
            self.server.create(repo, asked.get("private") or asked.get("visibility") == "private")
        self.send({"url": f"{self.server.url}/{repo}"}, 409 if exists else 200)

    def preupload(self, _):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".png")) else "regular" for path in paths}
        self.send(
            {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
        )

    def batch(self, _):
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            blob["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}
        self.send({"transfer": "basic", "objects": objects})

    def put(self, oid):
        self.server.blobs[oid] = self.body
        self.send(b"")

    def commit(self, repo):
        if self.server.broken:
            return self.send({"error": "Internal error"}, 500, {"Retry-After": 0})
        files = dict(self.server.files(repo))
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    self.server.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        sha = self.server.commit(repo, files)
        self.send({"commitUrl": f"{self.server.url}/{repo}/commit/{sha}", "commitOid": sha})

    def info(self, repo, revision):
        sha, files = self.server.resolve(repo, revision)
        siblings = [{"rfilename": name} for name in files]
        self.send({"id": repo, "sha": sha, "private": self.server.repos[repo]["private"], "siblings": siblings})

    def tree(self, repo, revision, folder):
        is_recursive = "recursive=true" in self.path.lower()
        entries = self.entries(repo, revision)
        below = [path for path in entries if path.startswith(f"{folder}/") or not folder]
        self.send([entries[path] for path in below if is_recursive or path.rpartition("/")[0] == folder])

    def paths(self, repo, revision):
        asked = parse_qs(self.body.decode())["paths"]
        self.send([entry for path, entry in self.entries(repo, revision).items() if path in asked])

    def entries(self, repo, revision):
        entries = {}
        for path, data in self.server.resolve(repo, revision)[1].items():
            entries[path] = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "oid": "0"}
        return entries

    def download(self, repo, revision, path):
        sha, files = self.server.resolve(repo, revision)
        content, headers = files[path], {"ETag": f'"{hashlib.sha1(files[path]).hexdigest()}"', "X-Repo-Commit": sha}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send(content[int(part[1]) : int(part[2]) + 1], 206, headers)
        if self.command == "GET":
            self.server.downloads.append(path)
        self.send(content, headers=headers)
