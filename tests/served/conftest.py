"""A mock of the OpenAI chat API on loopback. No test reaches any other host."""

import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

KEY = "sk-a-secret-key-0123456789"


class Server(ThreadingHTTPServer):
    """``reply`` makes a text of the prompt, or its tokens as ``{token: probability}`` each.

    ``fault`` may give a status and a message for a request and its number.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.reply = lambda prompt: "Yes"
        self.fault = lambda request, number: None
        self.requests, self.answered = [], []
        self.running = self.most_at_once = self.seconds = 0
        self.lock = threading.Lock()

    def handle_error(self, request, client_address):
        """A client that has timed out closes its connection."""

    def answer(self, request):
        with self.lock:
            self.requests.append(request)
            number = len(self.requests)
            self.running += 1
            self.most_at_once = max(self.most_at_once, self.running)
        time.sleep(self.seconds)
        fault = self.fault(request, number)
        with self.lock:
            self.running -= 1
        if fault:
            return fault[0], {"error": {"message": fault[1]}}
        prompt = request["messages"][-1]["content"]
        self.answered.append(prompt)
        return 200, {"choices": [choice_of(self.reply(prompt), request)]}


def choice_of(reply, request):
    if not isinstance(reply, list):
        message = reply if isinstance(reply, dict) else {"content": reply}
        return {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
    steps = []
    for chances in reply:
        ranked = sorted(chances, key=chances.get, reverse=True)
        top = [{"token": token, "logprob": math.log(chances[token])} for token in ranked]
        steps.append(top[0] | {"top_logprobs": top})
    choice = choice_of("".join(step["token"] for step in steps), request)
    return choice | ({"logprobs": {"content": steps}} if request.get("logprobs") else {})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, body = self.server.answer(request)
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def key():
    return KEY


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("openai")
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{running.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "127.0.0.1")
        yield running
        running.shutdown()
