"""Run the suite, and write the results file, the tables and the plots that the docs show."""

import argparse
from pathlib import Path

from benchmarks.harness.cases import HERE
from benchmarks.measure import Field
from benchmarks.report.plots import draw_plots
from benchmarks.report.results import Run, merged
from benchmarks.report.tables import INVARIANT_GROUPS, with_tables
from benchmarks.speed import add_arguments, chosen_cases, measure_all

DOCS = HERE.parent / "docs"
RESULTS = DOCS / "results.json"
PAGES = [HERE.parent / "README.md", DOCS / "performance.md"]


def publish(run: Run) -> None:
    if wrong := [str(result) for result in run.results if not result.is_complete]:
        raise SystemExit("\n".join(["The docs are left as they were, because of:", *wrong]))
    run.write(RESULTS)
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8"), run.results), encoding="utf-8")
    draw_plots(DOCS, run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="With --out, the docs are left alone.")
    add_arguments(parser)
    parser.add_argument(
        "--redraw",
        type=Path,
        nargs="*",
        metavar="FILE",
        help="time nothing, and publish docs/results.json, or else these files merged, a later one overruling",
    )
    args = parser.parse_args()
    if args.redraw is not None:
        return publish(merged([Run.read(path) for path in args.redraw or [RESULTS]]))
    out = args.out or HERE.parent / "build" / "results.json"
    (HERE.parent / "build").mkdir(exist_ok=True)
    measure_all(chosen_cases(parser, args), Field(args.rivals, INVARIANT_GROUPS), args.jobs, out)
    if not args.out:
        publish(merged([Run.read(path) for path in ([RESULTS, out] if args.groups else [out])]))


if __name__ == "__main__":
    main()
