"""The code blocks of a page of the manual, run as a reader would run them."""

import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from watcher import PATIENCE

BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# These download a package or a model. A test provides what they would have given.
DOWNLOADS = re.compile(r"pip install|hf://|^scripts/")
# The first line of a block that is a file is a comment with its name.
FILE_NAME = re.compile(r"(?:#|/\*) (\S+)(?: \*/)?\n")


def blocks(page):
    return [(language, textwrap.dedent(code)) for _, language, code in BLOCK.findall(page.read_text())]


def commands(code):
    return code.replace("\\\n", " ").splitlines()


class Reader:
    """Has one folder, and leaves each watcher running in a terminal of its own."""

    def __init__(self, folder, programs=()):
        self.folder, self.printed, self._watchers = folder, "", {}
        path = os.pathsep.join(map(str, [Path(sys.executable).parent, *programs, os.environ["PATH"]]))
        self._settings = {"cwd": folder, "env": os.environ | {"PATH": path}, "stdin": subprocess.DEVNULL}

    def follow(self, page):
        try:
            for language, code in blocks(page):
                self._take(language, code)
                for command in self._watchers:
                    self._wait_for(command)
        finally:
            for watcher in self._watchers.values():
                watcher.terminate()
            codes = [watcher.wait(PATIENCE) for watcher in self._watchers.values()]
        assert set(codes) <= {128 + signal.SIGINT, 0}

    def _take(self, language, code):
        if language == "sh":
            for command in commands(code):
                self._type(command)
        elif name := FILE_NAME.match(code):
            (self.folder / name[1]).write_text(code)
        elif language == "python":
            self._run([sys.executable, "-c", code])
        else:
            assert language == "text", f"nothing runs this block: {code}"

    def _type(self, command):
        if DOWNLOADS.search(command):
            return
        if "--watch" in command:
            self._watchers[command] = subprocess.Popen(shlex.split(command), **self._settings)
        else:
            self._run(["bash", "-eo", "pipefail", "-c", command])

    def _run(self, command):
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False, **self._settings
        )
        assert result.returncode == 0, f"{command[-1]}\n{result.stdout[-3000:]}{result.stderr[-3000:]}"
        self.printed += result.stdout

    def _wait_for(self, command):
        """Until the watcher has caught up, or has no source to build from."""
        words = shlex.split(re.sub(r" --exec .*", "", command).replace("--watch", "--check"))
        deadline = time.monotonic() + PATIENCE
        while True:
            check = subprocess.run(words, capture_output=True, text=True, check=False, **self._settings)
            if check.returncode == 0 or (check.returncode == 2 and "is locked" not in check.stderr):
                return
            assert time.monotonic() < deadline and self._watchers[command].poll() is None, check.stderr
            time.sleep(1)
