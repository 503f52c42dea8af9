"""Starts ranks as forks of one process that has imported torch. Python has one such server, so all tests share this."""

import multiprocessing

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preloaded"])
