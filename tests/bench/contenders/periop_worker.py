"""periop's sequencer and scorer, with the journal between them."""

import uvloop

from periop.app.service.serve import stop_on_signals
from periop.streams.worker import Scoring, Worker

from . import job

engine = job.engine()


class Loaded(Scoring):
    def engine(self):
        return engine


scoring = Loaded([])


async def main():
    await Worker(job.cluster(), job.KEY, scoring).run(stop_on_signals())


with job.measured():
    uvloop.run(main())
