"""As much of W&B's server as its client needs in order to log to one run and resume it. It listens on loopback."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
VIEWER = {"id": "u", "entity": "e", "username": "u", "flags": "{}", "teams": {"edges": []}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        request = json.loads(gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body)
        reply = self.take_stream(request) if "file_stream" in self.path else {"data": self.answer(request)}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def take_stream(self, request):
        if history := request.get("files", {}).get("wandb-history.jsonl"):
            self.server.rows[history["offset"] :] = history["content"]
        self.server.states += [(key, request[key]) for key in ("preempting", "exitcode") if key in request]
        return {}

    def answer(self, request):
        operation, rows = re.search(r"(?:query|mutation) (\w+)", request["query"])[1], self.server.rows
        name = (request.get("variables") or {}).get("name")
        run = {"id": "r", "name": name, "project": PROJECT, "historyLineCount": len(rows)}
        if operation == "UpsertBucket":
            self.server.ids.add(name)
            return {"upsertBucket": {"bucket": run, "inserted": True}}
        if operation == "RunResumeStatus":
            run |= {"summaryMetrics": rows[-1] if rows else "{}", "historyTail": json.dumps(rows[-1:])}
            run |= {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]", "config": "{}"}
            return {
                "model": PROJECT | {"bucket": run | {"wandbConfig": '{"t": 1}'} if name in self.server.ids else None}
            }
        if operation == "CreateRunFiles":
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return {"viewer": VIEWER, "serverInfo": {"features": []}}

    def log_message(self, *arguments):
        pass


@contextmanager
def wandb_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.ids, server.rows, server.states = set(), [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
