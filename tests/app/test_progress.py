"""Stages as a terminal and a pipe receive them."""

import os
import subprocess
import sys

import pytest

pty = pytest.importorskip("pty")
termios = pytest.importorskip("termios")

# Each stage lasts until the test has seen what it waits for, and sends a line.
PROGRAM = """
from derand_torch.progress import counted, stage, tell

with stage("Quick"):
    pass
with stage("Outer"):
    for item in counted("Inner", range(4)):
        if item == 3:
            input()
    tell("A warning")
print("result")
"""


def test_a_terminal_sees_long_stages_with_their_counts_and_is_left_clean():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [sys.executable, "-c", PROGRAM]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=terminal) as process:
        shown = b""
        while not (b"Outer [00:0" in shown and b"| 3/4 [" in shown):
            shown += os.read(screen, 4096)
        assert process.communicate(b"\n")[0] == b"result\n"
    shown += os.read(screen, 2**16)
    os.close(terminal)
    os.close(screen)
    assert b"A warning\r\n" in shown and b"Quick" not in shown
    assert not shown.rpartition(b"]")[2].strip()  # the last line that was drawn is wiped


def test_a_pipe_gets_only_the_messages():
    slow = PROGRAM.replace("input()", "import time; time.sleep(1.5)")
    done = subprocess.run([sys.executable, "-c", slow], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("result\n", "A warning\n")
