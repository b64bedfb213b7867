"""The wheel, installed away from the checkout with nothing but its own dependencies."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = "app", "evaluation", "feeds", "models", "schemas", "storage", "streams"


def test_the_wheel_holds_every_source_file_and_runs_the_demo(tmp_path, missing):
    uv = shutil.which("uv", path=Path(sys.executable).parent) or missing("uv is not beside this Python")
    source, environment = tmp_path / "source", tmp_path / "environment"
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {f"periop/{file.relative_to(source)}" for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert expected - set(zipfile.ZipFile(wheel).namelist()) == set()

    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, environment], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", environment, wheel], check=True)
    demo = [environment / "bin" / "periop", "demo", "--operations", "2", "--speed", "max", "--dir", "demo"]
    printed = subprocess.check_output(demo, cwd=tmp_path, text=True, env=os.environ | {"PYTHONPATH": ""})
    assert "The board is at http://127.0.0.1:" in printed
    assert "2 simulated operations finished" in printed
