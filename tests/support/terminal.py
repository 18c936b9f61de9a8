"""An interactive shell on a pseudo-terminal."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import termios

from tests.support.running import wait_for


class Terminal:
    def __init__(self, jobs):
        self._master, slave = pty.openpty()
        os.set_blocking(self._master, False)
        self.screen, self._seen = "", 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        # A test runner in the background of a script inherits these ignored, and would pass that on.
        shell = ["env", "--default-signal=INT,QUIT,TSTP", "setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
        jobs.popen(*shell, env={"PS1": "ready> ", "TERM": "xterm", "HISTFILE": ""}, start_new_session=False, **streams)
        os.close(slave)
        self.expect("ready> ")

    def type(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def echoes(self):
        return bool(termios.tcgetattr(self._master)[3] & termios.ECHO)

    def expect(self, pattern):
        def found():
            with contextlib.suppress(BlockingIOError):
                self.screen += os.read(self._master, 65536).decode(errors="replace")
            return re.compile(pattern).search(self.screen, self._seen)

        match = wait_for(found)
        self._seen = match.end()
        return match

    def status(self):
        self.expect("ready> ")
        self.type("echo status=$?\n")
        return int(self.expect(r"status=(\d+)\r\n")[1])

    def close(self):
        os.close(self._master)
