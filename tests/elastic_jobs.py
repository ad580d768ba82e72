"""An elastic job under `tfwire run`, which a test watches and steers."""

import contextlib
import queue
import re
import subprocess
import sys
import threading
import time

RUN = [sys.executable, "-m", "tfwire", "run"]


class Job:
    def __init__(self, process, folder):
        self.process, self.folder, self.lines = process, folder, []
        self._arrivals = queue.Queue()
        self._readers = [
            threading.Thread(target=self._read, args=[it], daemon=True)
            for it in (process.stdout, process.stderr)
        ]
        for reader in self._readers:
            reader.start()

    @property
    def output(self):
        return "".join(self.lines)

    def expect(self, pattern, seconds=60):
        """The first match in any line so far, or in one that comes in time."""
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self.output, re.MULTILINE)):
            if time.monotonic() > deadline or not any(it.is_alive() for it in self._readers):
                found = re.search(pattern, self.output, re.MULTILINE)
                assert found, f"no {pattern!r} in:\n{self.output}"
                break
            with contextlib.suppress(queue.Empty):
                self._arrivals.get(timeout=0.1)
        return found

    def wait(self):
        code = self.process.wait(60)
        for reader in self._readers:
            reader.join(10)
        assert not re.search("(?m)^Traceback", self.output), self.output
        return code

    def _read(self, pipe):
        for line in pipe:
            self.lines.append(line)
            self._arrivals.put(None)


@contextlib.contextmanager
def watching(process, folder):
    with process:
        try:
            yield Job(process, folder)
        finally:
            # On the hosts of the rig, the launcher is the child of nsenter.
            if process.args[0] == "nsenter" and process.poll() is None:
                subprocess.run(["pkill", "-KILL", "--parent", str(process.pid)])
            process.kill()


def start(folder, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return watching(subprocess.Popen([*RUN, *map(str, arguments)], cwd=folder, text=True, **pipes), folder)


def write(path, text):
    """In one piece, for a reader that polls."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text)
    draft.chmod(0o755)
    draft.replace(path)


def list_hosts(folder, *lines):
    """Has `hosts.sh` print them."""
    write(folder / "hosts.sh", "#!/bin/sh\n" + "".join(f"echo {line}\n" for line in lines))
