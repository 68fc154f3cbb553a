"""The tiny random models that tests and benchmarks serve. Run it to make them ahead."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODELS = ROOT / "build" / "models"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make(*names):
    script = Path(__file__).with_name("cpu-rig") / "make_models.py"
    subprocess.run([sys.executable, script, MODELS, CHAT_MODEL, *names], check=True)


def model(name):
    if not (MODELS / name).exists():
        make(name)
    return MODELS / name


if __name__ == "__main__":
    make()
