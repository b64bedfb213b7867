#!/bin/sh
# Rebuilds this bundle in a checkout, with `periop` on the PATH.
set -eu
cd "$(dirname "$0")/../../.."
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export PERIOP_DATABASE="sqlite:///$scratch/archive.db" PERIOP_PSEUDONYM_KEY=simulated-patients-only OMP_NUM_THREADS=1
periop simulate --operations 10000 --seed 100 --theatres 50 --sample-period 30 --database "$PERIOP_DATABASE"
periop train --outcome pain --method doseformer --config examples/pain.toml --out models/shipped/pain
