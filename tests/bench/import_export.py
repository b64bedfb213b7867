"""Time and memory of importing and exporting simulated three-hour operations sampled every 2 s.

python tests/bench/import_export.py [--operations 200] [--formats parquet csv avro]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from periop.feeds.simulator import Suite
from periop.schemas.record import as_datetime
from periop.schemas.vitals import CHANNELS


def write_tables(folder, operations):
    """As a hospital would: a case table and wide vitals, in local time."""
    cases = ["operation_id,patient_id,in_room"]
    with (folder / "vitals.csv").open("wb") as file:
        for recording, patient_id, slot, _ in Suite(operations, sample_period_s=2, minutes=180):
            rows = recording.rows[recording.rows["at"] < slot.at(180)]
            columns = {
                "operation_id": [recording.operation_id] * len(rows),
                "time": (rows["at"] // 1_000).astype("datetime64[s]"),
                **{name: pa.array(rows["values"][:, n], from_pandas=True) for n, name in enumerate(CHANNELS)},
            }
            csv.write_csv(pa.table(columns), file, csv.WriteOptions(include_header=len(cases) == 1))
            cases.append(f"{recording.operation_id},{patient_id},{as_datetime(slot.in_room_at):%F %T}")
    (folder / "cases.csv").write_text("\n".join(cases))
    (folder / "mapping.toml").write_text('timezone = "UTC"')


def timed(title, archive, *arguments):
    settings = {"PERIOP_PSEUDONYM_KEY": "a key for benchmarks", "PERIOP_DATABASE": f"sqlite:///{archive}"}
    command, began = [sys.executable, "-m", "periop.app", *map(str, arguments)], time.monotonic()
    child = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(child.pid, 0)
    assert status == 0, title
    cpu_s, wall_s = used.ru_utime + used.ru_stime, time.monotonic() - began
    print(f"{title:24} {cpu_s:6.1f} CPU s {wall_s:6.1f} s {used.ru_maxrss / 1024:6.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=200)
    parser.add_argument("--formats", nargs="*", default=["parquet", "csv", "avro"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work, tables = Path(name), Path(name, "tables")
        tables.mkdir()
        write_tables(tables, options.operations)
        print(f"vitals.csv has {(tables / 'vitals.csv').stat().st_size / 1e6:.0f} MB")
        timed("import csv", work / "a.db", "import", "csv", tables, "--mapping", tables / "mapping.toml")
        for kind in options.formats:
            timed(f"export {kind}", work / "a.db", "export", work / kind, "--format", kind)
            timed(f"import export {kind}", work / f"{kind}.db", "import", "export", work / kind)
