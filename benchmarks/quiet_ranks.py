"""The tests' gang without Ray, for benchmarks whose report would drown in the jobs' logs."""

import io
from contextlib import redirect_stdout

from tests.support.ranks import Ranks


class QuietRanks(Ranks):
    def run(self, *arguments, **options):
        with redirect_stdout(io.StringIO()):
            return super().run(*arguments, **options)
