"""As much of a Weights & Biases server as its client needs to make, fill, resume and read a run, on loopback."""

import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "ours", "entity": {"id": "e", "name": "us"}}


@dataclass
class Run:
    name: str
    config: str = "{}"
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.runs, self.deleted = f"http://127.0.0.1:{self.server_port}", {}, set()
        self.refusals = {}  # by a run's name: the HTTP status that its rows get
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def named(self, name):
        (run,) = (each for each in self.runs.values() if each.name == name)
        return run

    def delete(self, name):
        self.deleted |= {key for key, each in self.runs.items() if each.name == name}
        self.runs = {key: each for key, each in self.runs.items() if key not in self.deleted}

    def stream(self, key, request):
        if not (run := self.runs.get(key)):
            return 410, {}
        if run.name in self.refusals:
            return self.refusals[run.name], {}
        files = request.get("files", {})
        if rows := files.get("wandb-history.jsonl"):
            run.history[rows["offset"] :] = map(json.loads, rows["content"])
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        return 200, {}

    def query(self, text, variables):
        operation, key = re.search(r"(?:query|mutation) (\w+)", text)[1], variables.get("name")
        if operation == "CreateRunFiles":
            return 200, {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}}
        if operation == "UpsertBucket":
            key = key or variables["id"]
            if key in self.deleted:
                return 410, {"errors": [{"message": f"run {key} was previously created and deleted"}]}
            run = self.runs.setdefault(key, Run(variables.get("displayName")))
            run.config = variables.get("config") or run.config
            return 200, {"data": {"upsertBucket": {"bucket": self.describe(key)}}}
        found = self.describe(key) if key in self.runs else None
        viewer = {"id": "u", "entity": "us", "username": "us"}
        return 200, {"data": {"viewer": viewer, "model": PROJECT | {"bucket": found}, "project": {"run": found}}}

    def describe(self, key):
        run = self.runs[key]
        return {
            **{"id": key, "name": key, "displayName": run.name, "project": PROJECT, "config": run.config},
            **{"wandbConfig": '{"t": 1}', "summaryMetrics": json.dumps(run.summary), "state": "finished"},
            **{"historyLineCount": len(run.history), "eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]"},
            "historyTail": json.dumps(list(map(json.dumps, run.history[-1:]))),
            "historyKeys": {"lastStep": run.history[-1]["_step"]} if run.history else None,
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path.endswith("/file_stream"):
            status, answer = self.server.stream(self.path.split("/")[-2], request)
        else:
            status, answer = self.server.query(request["query"], request.get("variables") or {})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass
