"""`streampack build --watch` as a real process."""

import json
import subprocess
import time
from queue import Empty, Queue
from threading import Thread

import pytest
from support import COMMAND

# Only a failing test waits this long.
PATIENCE = 60


class Watching:
    def __init__(self, *arguments, cwd=None, env=None, as_json=True):
        command = [*COMMAND, "build", "--watch", *map(str, arguments), *(["--json"] if as_json else [])]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, cwd=cwd, env=env, stdout=pipe, stderr=pipe, text=True)
        self.results, self.messages = Queue(), Queue()
        self._readers = [
            Thread(target=lambda stream, lines: [lines.put(line) for line in stream], args=pair, daemon=True)
            for pair in ((self.process.stdout, self.results), (self.process.stderr, self.messages))
        ]

    def __enter__(self):
        for reader in self._readers:
            reader.start()
        return self

    def __exit__(self, *_):
        self.process.terminate()
        for reader in self._readers:
            reader.join(PATIENCE)
            assert not reader.is_alive()
        self.process.__exit__(None, None, None)

    def line(self):
        return self.results.get(timeout=PATIENCE)

    def report(self):
        return json.loads(self.line())

    def message(self, part):
        while part not in (line := self.messages.get(timeout=PATIENCE)):
            assert "Traceback" not in line
        return line

    def assert_no_build(self, seconds=1.0):
        with pytest.raises(Empty):
            print(self.results.get(timeout=seconds))
        assert self.process.poll() is None


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
