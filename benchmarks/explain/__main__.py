import argparse
import sys

from benchmarks import explain
from benchmarks.harness import report

parser = argparse.ArgumentParser("python -m benchmarks.explain", description=explain.__doc__)
parser.add_argument("--scale", type=float, default=1.0, help="a share of the full number of rows, from 0.1")
figures = list(explain.measure(parser.parse_args().scale, plans=True))
print()
sys.exit(0 if report(figures) else 1)
