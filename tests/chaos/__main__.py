"""`python tests/chaos`, with tests/ on the path instead of this folder."""

import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])
os.environ["OMP_NUM_THREADS"] = "1"

from chaos.campaign import main  # noqa: E402

sys.exit(main())
