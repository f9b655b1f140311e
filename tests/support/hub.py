"""A stand-in for the Hugging Face Hub. The real client runs, and its requests are answered here, with no socket."""

import base64
import hashlib
import json
import re
import sys
from contextlib import contextmanager
from urllib.parse import unquote

import pytest

REPOSITORY = r"(?P<repository>[^/]+/[^/]+)"


class Hub:
    def __init__(self, http):
        self.http = http
        self.commits = {}  # The files of each, by hash.
        self.branches = {}  # Hashes, by repository and name.
        self.downloaded = []

    def commit(self, repository, files, branch="main"):
        files = self.commits.get(self.branches.get((repository, branch)), {}) | files
        digest = hashlib.sha1(repr((repository, files)).encode()).hexdigest()
        self.commits[digest] = files
        self.branches[repository, branch] = self.branches[repository, digest] = digest
        return digest

    def files(self, repository, branch="main"):
        return self.commits[self.branches[repository, branch]]

    def answer(self, request):
        routes = {
            "/api/repos/create": self._create,
            "/api/validate-yaml": lambda request: self._json({}),
            f"/api/models/{REPOSITORY}/preupload/[^/]+": self._preupload,
            f"/api/models/{REPOSITORY}/commit/(?P<branch>[^/]+)": self._commit,
            f"/api/models/{REPOSITORY}(/revision/(?P<branch>[^/]+))?": self._describe,
            f"/api/models/{REPOSITORY}/tree/(?P<branch>[^/]+)": self._list,
            f"/{REPOSITORY}/resolve/(?P<branch>[^/]+)/(?P<name>.+)": self._file,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, unquote(request.url.path)):
                parts = {name: part or "main" for name, part in match.groupdict().items()}
                if "branch" in parts and (parts["repository"], parts["branch"]) not in self.branches:
                    return self._absent("RevisionNotFound")
                return route(request, **parts)
        return self._absent("EntryNotFound")

    def _json(self, content):
        return self.http.Response(200, json=content)

    def _absent(self, code, **headers):
        return self.http.Response(404, headers={"X-Error-Code": code, **headers})

    def _create(self, request):
        asked = json.loads(request.read())
        repository = f"{asked['organization']}/{asked['name']}"
        self.commit(repository, {})
        return self._json({"url": str(request.url.join(f"/{repository}"))})

    def _preupload(self, request, repository):
        paths = [file["path"] for file in json.loads(request.read())["files"]]
        return self._json({"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]})

    def _commit(self, request, repository, branch):
        lines = [json.loads(line) for line in request.read().splitlines()]
        added = [line["value"] for line in lines if line["key"] == "file"]
        digest = self.commit(repository, {file["path"]: base64.b64decode(file["content"]) for file in added}, branch)
        return self._json({"commitUrl": str(request.url.join(f"/{repository}/commit/{digest}")), "commitOid": digest})

    def _describe(self, request, repository, branch):
        siblings = [{"rfilename": name} for name in self.files(repository, branch)]
        return self._json({"id": repository, "sha": self.branches[repository, branch], "siblings": siblings})

    def _list(self, request, repository, branch):
        files = self.files(repository, branch).items()
        return self._json([{"type": "file", "path": n, "size": len(data), "oid": _tag(data)} for n, data in files])

    def _file(self, request, repository, branch, name):
        headers = {"X-Repo-Commit": self.branches[repository, branch]}
        data = self.files(repository, branch).get(name)
        if data is None:
            return self._absent("EntryNotFound", **headers)
        headers |= {"ETag": f'"{_tag(data)}"', "Content-Length": str(len(data))}
        if request.method == "HEAD":
            return self.http.Response(200, headers=headers)
        self.downloaded.append(name)
        return self.http.Response(200, headers=headers, content=data)


def _tag(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@contextmanager
def local_hub(cache):
    client = pytest.importorskip("huggingface_hub")
    http = sys.modules[type(client.get_session()).__module__.partition(".")[0]]  # Its HTTP library varies.
    hub = Hub(http)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", "hf_stand_in")
        patch.setattr(client.constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(client.constants, "HF_HUB_OFFLINE", False)
        patch.setattr(client.constants, "HF_HUB_DISABLE_XET", True)  # That protocol has a client of its own.
        client.set_client_factory(lambda: http.Client(transport=http.MockTransport(hub.answer)))
        try:
            yield hub
        finally:
            client.set_client_factory(client.utils._http.default_client_factory)
