"""A program that holds its resources and uses no CPU, until its job is ended."""

import signal

signal.pause()
