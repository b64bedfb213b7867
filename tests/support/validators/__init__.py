"""Other people's validators, from npm: the AsyncAPI Initiative's parser, and Medplum's for FHIR R4."""

import json
import shutil
import subprocess
from pathlib import Path

FOLDER = Path(__file__).parent


def faults(standard, documents, missing):
    """A list of faults for each document."""
    if not shutil.which("npm"):
        missing("Node.js and npm are not installed")
    if not (FOLDER / "node_modules/.package-lock.json").exists():
        subprocess.run(["npm", "ci", "--no-audit", "--no-fund"], cwd=FOLDER, check=True)
    command = ["node", FOLDER / f"{standard}.js"]
    return json.loads(subprocess.check_output(command, input=json.dumps(documents), text=True))
