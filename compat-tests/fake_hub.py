"""The Hub, as far as the stock client's source shows it, with a local backend behind it.

It is both HF_ENDPOINT and the HTTP proxy through which jobs are reached.
"""

import base64
import json
from http.client import HTTPConnection
from urllib.parse import parse_qs, urlsplit

from web import Web

EXTENSION_ROUTES = ["/host/", "/uploads", "/stdin", "/signal"]
EXTENSION_HEADERS = ["idempotency-key", "x-sandbox-boot", "x-sandbox-job"]
EXTENSION_FIELDS = ["encoding", "open_stdin", "labels", "max_lifetime_secs"]


class FakeHub(Web):
    token = "hf_theUsersOwnToken"

    def __init__(self, backend):
        super().__init__(self.route)
        self.backend = backend
        self.files = {}
        self.is_private = False
        # Makes every job's server look like the official one: protocol 3 and nothing more.
        self.is_official = False
        self.page_size = 100
        # The first to return an answer gives it.
        self.interceptors = []
        self.change_spec = lambda spec: None

    def specs(self):
        created = (r for r in self.requests if r.method == "POST" and r.path.count("/") == 3)
        return [r.json() for r in created if r.path.startswith("/api/jobs/")]

    def stages(self):
        connection = HTTPConnection(urlsplit(self.backend["endpoint"]).netloc)
        bearer = {"authorization": f"Bearer {self.backend['token']}"}
        connection.request("GET", "/api/jobs/me", headers=bearer)
        return [job["status"]["stage"] for job in json.load(connection.getresponse())]

    def route(self, request):
        for intercept in self.interceptors:
            if answer := intercept(request):
                return answer
        if "/resolve/" in request.path:
            found = None if self.is_private else self.files.get(request.path)
            return (200, {}, found) if found else (404, {}, {"error": "Not found"})
        if request.headers["authorization"] != f"Bearer {self.token}":
            return 401, {"x-error-message": "Invalid credentials in Authorization header"}, b""
        if "--" in request.headers["host"]:
            return self.job(request)
        if request.path.startswith(("/api/jobs/", "/api/whoami")):
            return self.jobs_api(request)
        return self.repository(request)

    def relay(self, request, path, body):
        connection = HTTPConnection(urlsplit(self.backend["endpoint"]).netloc)
        headers = {name.lower(): value for name, value in request.headers.items()}
        headers["authorization"] = f"Bearer {self.backend['token']}"
        for name in ["content-length", *(EXTENSION_HEADERS if self.is_official else [])]:
            headers.pop(name, None)
        connection.request(request.method, f"{path}?{request.query}", body, headers)
        response = connection.getresponse()
        if response.headers["content-type"] == "application/json":
            return response.status, {}, json.load(response)
        return response.status, {}, iter(response.read1, b"")

    def job(self, request):
        body = request.body
        if self.is_official and any(route in request.path for route in EXTENSION_ROUTES):
            return 404, {}, {"error": "not found"}
        if self.is_official and request.headers["content-type"] == "application/json":
            kept = {k: v for k, v in request.json().items() if k not in EXTENSION_FIELDS}
            body = json.dumps(kept).encode()
        status, headers, answer = self.relay(request, request.path, body)
        if self.is_official and request.path == "/health":
            answer = {k: v for k, v in answer.items() if k not in ["features", "boot", "room"]}
        return status, headers, answer

    def jobs_api(self, request):
        parts, body = request.path.split("/"), request.body
        is_collection = len(parts) == 4
        parts[3:4] = ["me"] if len(parts) > 3 else []
        if is_collection and request.method == "POST":
            spec = request.json() | {"flavor": "cpu-basic", "volumes": []}
            self.change_spec(spec)
            body = json.dumps(spec).encode()
        status, headers, answer = self.relay(request, "/".join(parts), body)
        if isinstance(answer, list):
            start = int(parse_qs(request.query).get("start", [0])[-1])
            answer, rest = answer[start:][: self.page_size], answer[start + self.page_size :]
            page = f"{self.url}{request.path}?{request.query}&start="
            following = f', <{page}{start + self.page_size}>; rel="next"' if rest else ""
            headers = {"link": f'<{page}0>; rel="first"{following}'}
        for job in answer if isinstance(answer, list) else [answer]:
            if isinstance(job, dict) and "status" in job:
                job |= {"arguments": None, "volumes": None, "secrets": ["SBX_TOKEN"], "tags": []}
        return status, headers, answer

    def repository(self, request):
        if request.path == "/api/repos/create":
            repo = request.json()
            return 200, {}, {"url": f"{self.url}/{repo['organization']}/{repo['name']}"}
        if "/preupload/" in request.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {}, {"files": [file | mode for file in request.json()["files"]]}
        if "/commit/" in request.path:
            repo = "/".join(request.path.split("/")[3:5])
            for line in map(json.loads, request.body.splitlines()):
                if line["key"] == "file":
                    content = base64.b64decode(line["value"]["content"])
                    self.files[f"/{repo}/resolve/main/{line['value']['path']}"] = content
            return 200, {}, {"commitUrl": f"{self.url}/{repo}/commit/0", "commitOid": "0"}
        return 404, {}, {"error": "Not found"}
