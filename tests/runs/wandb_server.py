"""As much of a W&B server as the real client needs, on loopback, with the faults that a real one has."""

import gzip
import json
import os
import re
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote
from urllib.request import urlopen

import lightning as L

KEY = "0123456789abcdef" * 2 + "01234567"

_ARTIFACT = {
    "artifactSequence": {"name": "model", "project": None},
    "artifactType": {"name": "model"},
    "state": "COMMITTED",
    "tags": [],
    "ttlIsInherited": False,
    **dict.fromkeys(["id", "digest", "createdAt"], "1"),
    **dict.fromkeys(["versionIndex", "ttlDurationSeconds", "size", "fileCount"], 0),
    **dict.fromkeys(["description", "metadata", "historyStep", "commitHash", "updatedAt"]),
}


class Outage(L.Callback):
    """Brings a fault on the server in the second epoch, once some of the history has arrived."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1 and (fault := os.environ.get("OUTAGE")):
            urlopen(f"{os.environ['WANDB_BASE_URL']}/outage", fault.encode()).close()


@dataclass
class StoredRun:
    fields: dict = field(default_factory=dict)
    lines: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def history(self):
        return [json.loads(line) for _, line in sorted(self.lines.items())]

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields["config"]).items() if key != "_wandb"}

    @property
    def pictures(self):
        """The names of the pictures that the history mentions and that have arrived."""
        images = [(name, value) for row in self.history for name, value in row.items() if isinstance(value, dict)]
        return sorted(name for name, image in images if self.files.get(image["path"]))


class Server:
    """`fault` is None, "refuses", "hangs", "fails" with status 500, or "loses files", where only uploads hang."""

    def __init__(self):
        self.runs = defaultdict(StoredRun)
        self.artifacts = {}
        self.sweep, self.queue = None, []  # a sweep's YAML, and the parameters of its runs to come
        self.seconds_per_megabyte = 0
        self.fault, self.port = None, 0
        self._listen()
        self.url = f"http://127.0.0.1:{self.port}"

    def _listen(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._http.owner, self.port = self, self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()

    def set_fault(self, fault):
        earlier, self.fault = self.fault, fault
        if fault == "refuses" != earlier:
            self._http.shutdown()
            self._http.server_close()
        elif earlier == "refuses" != fault:
            self._listen()

    def models(self):
        return [found["files"]["best.ckpt"] for found in self.artifacts.values() if found["state"] == "COMMITTED"]

    def stream(self, run_id, sent):
        run = self.runs[run_id]
        if history := sent.get("files", {}).get("wandb-history.jsonl"):
            # Lines are numbered by the client, and one that is sent again is not stored again.
            run.lines = dict(enumerate(history["content"], history["offset"])) | run.lines
        if summary := sent.get("files", {}).get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        run.exit_code = sent.get("exitcode", run.exit_code)
        return {}

    def store(self, path, data):
        kind, owner, name = unquote(path).split("/", 3)[1:]
        (self.runs[owner].files if kind == "run" else self.artifacts[owner]["files"])[name] = data

    def answer(self, query, given):
        given = given.get("input", given)
        match re.search(r"(?:query|mutation)\s*(\w*)", query)[1]:
            case "Viewer" | "GetViewer" | "GetDefaultEntity" | "":
                viewer = {"id": "1", "entity": "team", "username": "me", "flags": "{}"}
                return {"viewer": viewer, "serverInfo": {"cliVersionInfo": {"max_cli_version": "1.0"}}}
            case "UpsertBucket":
                run = self.runs[given["name"]]
                run.fields |= {key: value for key, value in given.items() if value is not None}
                project = {"id": "1", "name": run.fields["project"], "entity": {"id": "1", "name": "team"}}
                bucket = {"id": given["name"], "name": given["name"], "project": project}
                return {"upsertBucket": {"bucket": bucket | {"sweepName": run.fields.get("sweep")}}}
            case "RunResumeStatus":
                return {"model": {"bucket": self._resumed(given["name"]) if given["name"] in self.runs else None}}
            case "CreateRunFiles":
                files = [{"name": n, "uploadUrl": f"{self.url}/run/{given['run']}/{n}"} for n in given["files"]]
                return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
            case "CreateArtifact":
                found = self.artifacts.setdefault(given["digest"], {"state": "PENDING", "files": {}})
                artifact = {"id": given["digest"], "state": found["state"], "artifactSequence": {}}
                return {"createArtifact": {"artifact": artifact}}
            case "CreateArtifactManifest":
                file = {"uploadUrl": f"{self.url}/artifact/{given['artifactID']}/manifest", "uploadHeaders": []}
                return {"createArtifactManifest": {"artifactManifest": {"id": "1", "file": file}}}
            case "CreateArtifactFiles":
                nodes = [
                    {"uploadUrl": f"{self.url}/artifact/{f['artifactID']}/{f['name']}", "artifact": {"id": "1"}}
                    for f in given["artifactFiles"]
                ]
                return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}
            case "CommitArtifact":
                self.artifacts[given["artifactID"]]["state"] = "COMMITTED"
                return {"commitArtifact": {"artifact": {"id": given["artifactID"]}}}
            case "ArtifactByID":
                return {"artifact": _ARTIFACT}
            case "SweepWithRuns":
                return {"project": {"sweep": {"name": "sweep", "config": self.sweep, "runs": {"edges": []}}}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "1"}}}
            case "Heartbeat":
                commands = [] if json.loads(given["runState"]) or not self.queue else [self._next_in_sweep()]
                return {"agentHeartbeat": {"agent": {"id": "1"}, "commands": json.dumps(commands)}}
        return {"project": None}

    def _resumed(self, run_id):
        run = self.runs[run_id]
        return {
            "id": run_id,
            "config": run.fields["config"],
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.lines),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }

    def _next_in_sweep(self):
        arguments = {key: {"value": value} for key, value in self.queue.pop(0).items()}
        program = re.search(r"program: (\S+)", self.sweep)[1]
        return {"type": "run", "run_id": f"swept{len(self.queue)}", "program": program, "args": arguments}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server.owner
        with suppress(ConnectionError):
            while server.fault == "hangs" or (server.fault == "loses files" and self.command == "PUT"):
                time.sleep(0.1)
            body = self._body(server.seconds_per_megabyte)
            if server.fault == "fails":
                return self._reply(500, {})
            answer = {}
            if self.command == "PUT":
                server.store(self.path, body)
            elif self.path == "/outage":
                while not any(run.lines for run in list(server.runs.values())):
                    time.sleep(0.05)
                server.set_fault(body.decode())
            elif self.path == "/graphql":
                sent = json.loads(body)
                answer = {"data": server.answer(sent["query"], sent.get("variables") or {})}
            elif self.path.endswith("/file_stream"):
                answer = server.stream(self.path.split("/")[-2], json.loads(body))
            return self._reply(200, answer)

    do_PUT = do_GET = do_POST

    def _body(self, seconds_per_megabyte):
        body, length = bytearray(), int(self.headers.get("Content-Length", 0))
        while len(body) < length:
            if not (piece := self.rfile.read(min(2**16, length - len(body)))):
                raise ConnectionError
            body += piece
            time.sleep(seconds_per_megabyte * len(piece) / 2**20)
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else bytes(body)

    def _reply(self, status, answer):
        text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *arguments):
        pass
