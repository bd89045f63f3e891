"""Enough of the Hub's HTTP API, on the loopback interface, for the real client to push and load."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

USER = "me"


class MockHub(ThreadingHTTPServer):
    """`repos` maps an id to its branches and commit hashes, and each of those to its files."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.messages = {}, set(), []
        self.refuses = self.throttles = None
        # A mirror passes on a 404, but not the headers that say what was not found.
        self.is_mirror = False

    def files(self, repo, revision="main"):
        return self.repos[repo][revision]

    def commit(self, repo, files, branch="main"):
        self.repos.setdefault(repo, {}).update({branch: files, commit_hash(files): files})


def commit_hash(files):
    return hashlib.sha1(b"".join(name.encode() + content for name, content in sorted(files.items()))).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def missing(self, what, **headers):
        if self.server.is_mirror:
            return self.reply(b"Not found", 404)
        return self.reply({"error": f"{what} not found"}, 404, X_Error_Code=f"{what}NotFound", **headers)

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if hub.refuses and hub.refuses in path:
            return self.reply({"error": "You may not write here"}, 403)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or USER}/{request['name']}"
            if repo not in hub.repos:
                hub.commit(repo, {})
                if request.get("private") or request.get("visibility") == "private":
                    hub.private.add(repo)
            return self.reply({"url": f"{hub.url}/{repo}"})
        repo, action, branch = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/(.+)", path).groups()
        if action == "branch":
            hub.repos[repo].setdefault(branch, hub.files(repo))
            return self.reply({})
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        files = dict(hub.files(repo, branch))
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "header":
                hub.messages.append(line["value"]["summary"])
            elif line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            else:
                del files[line["value"]["path"]]
        hub.commit(repo, files, branch)
        return self.reply(
            {"commitUrl": f"{hub.url}/{repo}/commit/{commit_hash(files)}", "commitOid": commit_hash(files)}
        )

    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        if path == "/api/whoami-v2":
            return self.reply({"name": USER})
        if self.server.throttles and self.server.throttles in path:
            return self.reply({"error": "Too many requests"}, 429)
        found = re.fullmatch(r"/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not found or found[1] not in self.server.repos:
            return self.missing("Repo")
        repo, action, revision, name = found.groups()
        if (files := self.server.repos[repo].get(revision or "main")) is None:
            return self.missing("Revision")
        if action == "resolve" and name in files:
            etag = f'"{hashlib.sha1(files[name]).hexdigest()}"'
            return self.reply(files[name], ETag=etag, X_Repo_Commit=commit_hash(files))
        if action == "tree" and (inside := [file for file in files if not name or file.startswith(f"{name}/")]):
            return self.reply([{"type": "file", "path": f, "size": len(files[f]), "oid": "0" * 40} for f in inside])
        if action in ("resolve", "tree"):
            return self.missing("Entry", X_Repo_Commit=commit_hash(files))
        facts = {"id": repo, "sha": commit_hash(files), "private": repo in self.server.private}
        return self.reply(facts | {"siblings": [{"rfilename": f} for f in files]})

    do_HEAD = do_GET
