"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all, and exits 1 if a goal is missed."""

import importlib
import sys
from pathlib import Path

from benchmarks.harness import report


def main(wanted: list[str]) -> int:
    found = [*Path(__file__).parent.glob("*.py"), *Path(__file__).parent.glob("*/__init__.py")]
    measuring = (path for path in found if "\ndef measure(" in path.read_text())
    names = sorted(path.parent.name if path.stem == "__init__" else path.stem for path in measuring)
    if unknown := set(wanted) - set(names):
        raise SystemExit(f"there is no benchmark {unknown.pop()}; choose from {', '.join(names)}")
    met = True
    for name in wanted or names:
        print(f"\n{name}", flush=True)
        met &= report(importlib.import_module(f"benchmarks.{name}").measure())
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
