"""A running `tpinfer serve`, and plain calls to it."""

import base64
import json
import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import openai
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.ranks import start, until


class Api:
    def __init__(self, log, key="EMPTY", job=None):
        found = re.search(r"Serving (\S+) at (\S+)/v1", log)
        assert found, log
        (self.model, self.url), self.job = found.groups(), job
        self.headers = {"Authorization": f"Bearer {key}"}
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def post(self, body, route="chat/completions", **settings):
        data = json.dumps(body) if isinstance(body, dict | list) else body
        return requests.post(f"{self.url}/v1/{route}", data, headers=self.headers, **{"timeout": 120} | settings)

    def chat(self, content, **fields):
        """The answer's JSON, or the error's with its `status`."""
        response = self.post(asking(content, **fields))
        return response.json() if response.ok else response.json()["error"] | {"status": response.status_code}

    def endless(self, **fields):
        """A stream that has begun, and would go on for a long time."""
        return self.post(asking("Go on.", stream=True, ignore_eos=True, **fields), stream=True)

    def health(self):
        return requests.get(f"{self.url}/health", timeout=10).status_code

    def metric(self, name):
        families = text_string_to_metric_families(requests.get(f"{self.url}/metrics", timeout=10).text)
        [value] = [sample.value for family in families for sample in family.samples if sample.name == name]
        return value

    def unnamed_files(self):
        """The temporary files that the ranks hold."""
        links = [link for process in self.job.processes for link in Path(f"/proc/{process.pid}/fd").iterdir()]
        names = [os.path.realpath(link) for link in links]
        return [name for name in names if name.startswith(f"{tempfile.gettempdir()}/#")]


def asking(content, **fields):
    return {"messages": [{"role": "user", "content": content}], **fields}


def media_part(url, kind="image_url"):
    return {"type": kind, kind: {"url": str(url)}}


def data_url(path):
    return f"data:application/octet-stream;base64,{base64.b64encode(path.read_bytes()).decode()}"


def events(response):
    """Of a stream, up to its [DONE], which must come."""
    *lines, last = (line.removeprefix(b"data: ") for line in response.iter_lines() if line)
    assert last == b"[DONE]"
    return list(map(json.loads, lines))


@contextmanager
def server(ranks, *words, key="EMPTY", **settings):
    job = start(ranks, "serve", *words, "--port", 0, **settings)
    try:
        until(lambda: "Serving" in job.read("err") or not job.processes[0].is_alive(), 240)
        yield Api(job.read("err"), key, job)
    finally:
        for process in job.processes:
            process.terminate()
        job.wait(60)
