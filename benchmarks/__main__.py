"""Time khop against DGL and PyG, and print Markdown tables of time, peak memory and ratios.

Libraries run sequentially, each in a fresh Linux process. DGL and PyG are installed under
benchmarks/.peers on first use. Public datasets are read from the directory in KHOP_DATA.
"""

import argparse

from benchmarks import commands, steps
from benchmarks.environments import ENVIRONMENTS
from benchmarks.graphs import CASES
from benchmarks.selection import Selection

SUITES = steps.SUITES | {
    "command": commands.report_end_to_end_time,
    "first-run": commands.report_first_run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    models = [model for suite in steps.SUITES.values() for model in suite.models]
    for name, choices in (
        ("graph", CASES),
        ("model", models),
        ("environment", map(str, ENVIRONMENTS)),
    ):
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=[])
    parser.add_argument("--seconds", type=float, default=2, help="time budget for repeating a step")
    options = vars(parser.parse_args())
    names = options.pop("suites") or SUITES
    if unknown := set(names) - set(SUITES):
        parser.error(f"no suite {min(unknown)!r}: choose from {', '.join(SUITES)}")
    for name in names:
        SUITES[name](Selection(**options))


if __name__ == "__main__":
    main()
