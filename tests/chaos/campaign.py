"""Several seeds on one set of servers. The last line is `N faults, N lost, N wrong`."""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support.services.postgres import Postgres
from support.services.registry import Apicurio

from .faults import FAULTS, STEPS, draw
from .launcher import BUILDS
from .run import Run, chaotic_kafka


def _options(arguments):
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="how many")
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=21, help="for each seed")
    parser.add_argument(
        "--only", action="append", choices=FAULTS, metavar="FAULT", help="just these, in order"
    )
    parser.add_argument("--brokers", type=int, default=3)
    parser.add_argument("--build", choices=BUILDS, default="hurried")
    return parser.parse_args(arguments)


def main(arguments=None):
    options, folder = _options(arguments), Path(tempfile.mkdtemp(prefix="periop-chaos-"))
    sys.stdout.reconfigure(line_buffering=True)
    print(f"logs are in {folder}, and stay if anything fails")
    struck, lost, wrong = Counter(), 0, 0
    with (
        chaotic_kafka(folder / "kafka", options.brokers) as kafka,
        Postgres() as postgres,
        Apicurio(folder) as registry,
    ):
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            began_s, faults = time.monotonic(), options.only or draw(random.Random(seed), options.faults)
            faults = [name for name in faults if options.brokers > 2 or name != "move leaders"]
            servers = kafka, postgres, registry if "registry outage" in faults else None
            run = Run(seed, folder / f"seed-{seed}", kafka.address, postgres.url, options.build, *servers)
            verdict = run.play(faults, print)
            for found in (verdict.lost, verdict.wrong):
                sys.stdout.writelines(f"  ! {line}\n" for line in list(dict.fromkeys(found))[:5])
            print(
                f"seed {seed}: {len(run.struck)} faults, {len(run.load.operations)} operations, "
                f"{len(run.load.sender.acknowledged):,} inputs, {verdict.events:,} events, "
                f"{verdict.repeats:,} repeats, {len(verdict.lost)} lost, {len(verdict.wrong)} wrong, "
                f"{time.monotonic() - began_s:.0f} s"
            )
            struck.update(
                f"{name.split()[0]} a worker" if name.endswith(STEPS) else name for name in run.struck
            )
            lost, wrong = lost + len(verdict.lost), wrong + len(verdict.wrong)
    if not (lost or wrong):
        shutil.rmtree(folder)
    print(", ".join(f"{name} {count}" for name, count in struck.most_common()))
    print(f"{struck.total()} faults, {lost} lost, {wrong} wrong")
    return int(bool(lost or wrong))
