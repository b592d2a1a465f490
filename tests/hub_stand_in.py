"""A stand-in for the Hub on loopback, which speaks enough of its protocol for the real client."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ACCOUNT = "tester"


@dataclass
class Repository:
    private: bool | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    uploads: list[set[str]] = field(default_factory=list)
    branches: set[str] = field(default_factory=lambda: {"main"})
    last_branch: str | None = None

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.refused_paths = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def host(self, repo_id, folder):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.repositories[repo_id] = Repository(files=files)
        return self.repositories[repo_id]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def missing(self, code, **headers):
        self.reply({"error": code}, 404, {"X-Error-Code": code, **headers})

    def do_POST(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.refused_paths and self.server.refused_paths in path:
            return self.reply({"error": "This token cannot write"}, 403)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo_id = f"{request.get('organization') or ACCOUNT}/{request['name']}"
            private = request["visibility"] == "private" if "visibility" in request else request.get("private")
            status = 409 if repo_id in self.server.repositories else 200
            self.server.repositories.setdefault(repo_id, Repository(private))
            return self.reply({"url": f"{self.server.url}/{repo_id}"}, status)
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(preupload|commit|branch)/(.+)", path)
        if not match or match[1] not in self.server.repositories:
            return self.missing("RepoNotFound")
        branches = self.server.repositories[match[1]].branches
        if match[2] == "branch":
            branches.add(match[3])
            return self.reply({})
        if match[3] not in branches:
            return self.missing("RevisionNotFound")
        self.server.repositories[match[1]].last_branch = match[3]
        if match[2] == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        return self.commit(match[1], [json.loads(line) for line in body.splitlines()])

    def commit(self, repo_id, operations):
        repository = self.server.repositories[repo_id]
        added = {o["value"]["path"]: base64.b64decode(o["value"]["content"]) for o in operations if o["key"] == "file"}
        for operation in operations:
            if operation["key"] == "deletedFile":
                del repository.files[operation["value"]["path"]]
        repository.files |= added
        repository.uploads.append(set(added))
        self.reply({"commitUrl": f"{self.server.url}/{repo_id}/commit/{repository.sha}", "commitOid": repository.sha})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path)
        repository = self.server.repositories.get(match[1]) if match else None
        if repository is None:
            return self.missing("RepoNotFound")
        kind, name, commit = match[2], match[3], {"X-Repo-Commit": repository.sha}
        if kind == "resolve":
            if name not in repository.files:
                return self.missing("EntryNotFound", **commit)
            content = repository.files[name]
            return self.reply(content, headers={"ETag": f'"{hashlib.sha1(content).hexdigest()}"', **commit})
        if kind == "tree":
            folders = {file.rpartition("/")[0] for file in repository.files} - {"", name}
            entries = [{"type": "directory", "path": path, "oid": "0"} for path in folders if path.startswith(name)]
            entries += [
                {"type": "file", "path": file, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for file, content in repository.files.items()
                if file.startswith(name)
            ]
            if "recursive=true" not in self.path.lower():
                entries = [entry for entry in entries if entry["path"].rpartition("/")[0] == name]
            return self.reply(entries) if entries or not name else self.missing("EntryNotFound")
        siblings = [{"rfilename": file} for file in repository.files]
        return self.reply({"id": match[1], "sha": repository.sha, "siblings": siblings})

    do_HEAD = do_GET
