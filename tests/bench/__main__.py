"""make bench: periop against its peers and against the limits, on Apache Kafka. All data is simulated."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.remove(str(Path(__file__).parent))

from bench import archiving, backlog, graph, latency, memory
from bench.backlog import Shape
from bench.harness import ROOT
from support.services.kafka import Kafka
from support.services.postgres import Postgres

MAIN = Shape(300)
FOR_FAUST = Shape(40)
"""Its cost for each message does not depend on the backlog's size, and the whole would take it minutes."""
CONTENDERS = {
    "periop": ("periop_worker",),
    "bytewax": ("bytewax_flow",),
    "quix": ("quix_app",),
    "decode_only": ("decode_only",),
    "fastavro_only": ("decode_only", "fastavro"),
}
SHAPES = {
    "one sample a minute": Shape(1_000, period_s=60),
    "one channel a message": Shape(60, one_channel=True),
    "20 operations": Shape(20, minutes=180),
    "12-hour operations": Shape(12, minutes=720),
}


def spread(values):
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def throughput(broker, _postgres, options):
    rates = {name: [] for name in (*CONTENDERS, "faust")}
    with backlog.backlog(broker, MAIN) as main, backlog.backlog(broker, FOR_FAUST) as small:
        for _ in range(options.runs):
            for name, contender in CONTENDERS.items():
                rates[name].append(backlog.rate(main, *contender)[0])
            rates["faust"].append(backlog.rate(small, "faust_app")[0])
        _, split = backlog.rate(main, "periop_worker", workers=2)
    median = {name: statistics.median(values) for name, values in rates.items()}
    return {
        "vs_best_peer": median["periop"] / max(median["bytewax"], median["quix"]),
        "vs_plain_faust": median["periop"] / median["faust"],
        "of_limit": median["periop"] / median["decode_only"],
        "messages": main.messages,
        "messages_per_cpu_s": {name: spread(values) for name, values in rates.items()},
        "two_workers_cpu_s": split,
    }


def shapes(broker, _postgres, _options):
    found = {}
    for label, shape in SHAPES.items():
        with backlog.backlog(broker, shape) as one:
            found[label] = {name: backlog.rate(one, *CONTENDERS[name])[0] for name in ("periop", "bytewax")}
    return {"shapes_messages_per_cpu_s": found}


def live(broker, _postgres, _options):
    ours, bare = (latency.measure(broker, contender, 2_000) for contender in ("periop_worker", "relay"))
    return {
        "p99_vs_bare": ours.p99_ms / bare.p99_ms,
        "live": {"periop": ours._asdict(), "relay": bare._asdict()},
    }


def capacity(broker, _postgres, options):
    tried = {}
    for operations in options.operations:
        tried[operations] = latency.measure(broker, "periop_worker", operations, measured_s=70)._asdict()
        if tried[operations]["p99_ms"] >= 1_000:
            break
    held = max((count for count, one in tried.items() if one["p99_ms"] < 1_000), default=0)
    return {"operations_per_worker": held, "capacity": tried}


def sink(broker, postgres, options):
    ours, bare = zip(*(archiving.rates(broker, postgres) for _ in range(options.runs)), strict=True)
    return {
        "sink_vs_copy": statistics.median(ours) / statistics.median(bare),
        "rows_per_s": {"sink": spread(ours), "copy": spread(bare)},
    }


def models(_broker, _postgres, _options):
    figures = graph.measure()
    kilobytes = memory.kilobytes_per_operation()
    return {
        "graph_100k_vs_1k": figures.pop("graph_100k_vs_1k"),
        "graph": figures,
        "kb_per_operation": kilobytes,
    }


PARTS = {part.__name__: part for part in (throughput, shapes, live, capacity, sink, models)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="Keeps the other parts' last figures.")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--operations", type=int, nargs="+", default=[5_000, 10_000], help="For capacity.")
    options, file = parser.parse_args(), ROOT / "build" / "bench.json"
    figures = json.loads(file.read_text()) if options.only and file.exists() else {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        broker = os.environ.get("PERIOP_TEST_BROKER") or stack.enter_context(Kafka(folder)).address
        postgres = os.environ.get("PERIOP_TEST_DATABASE") or stack.enter_context(Postgres()).url
        for name in options.only or PARTS:
            figures |= (found := PARTS[name](broker, postgres, options))
            print(json.dumps(found, indent=2), flush=True)
            file.write_text(json.dumps(figures, indent=2) + "\n")


main()
