import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_promise_names_a_test_that_exists():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/reliability.md").read_text()))
    sources = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    assert named
    assert named - set(re.findall(r"def (test_\w+)", sources)) == set()
