"""Runs the compiler and its kin."""

import subprocess


def run(*command, text=None):
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    return result.stdout
