"""Run the suite, and write the results file, the tables and the plots that the docs show."""

import argparse
import json
from pathlib import Path

from benchmarks.harness.cases import HERE
from benchmarks.measure import Field
from benchmarks.report.models import model_tables, read_speeds
from benchmarks.report.plots import draw_plots
from benchmarks.report.results import Run, by_group, merged
from benchmarks.report.tables import INVARIANT_GROUPS, ratios_alone, suite_tables, with_tables
from benchmarks.speed import add_arguments, chosen_cases, measure_all

DOCS = HERE.parent / "docs"
RESULTS, ON_H200 = DOCS / "results.json", DOCS / "results_h200.json"
SPEEDS, PERPLEXITIES = DOCS / "model_speeds.json", DOCS / "perplexities.json"
PAGES = [HERE.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def redrawn(page: Path, run: Run) -> str:
    of_models = model_tables(read_speeds(SPEEDS), json.loads(PERPLEXITIES.read_text()))
    on_h200 = {"h200": ratios_alone(by_group(Run.read(ON_H200).results))}
    return with_tables(page.read_text(encoding="utf-8"), suite_tables(run.results) | on_h200 | of_models)


def publish(run: Run) -> None:
    wrong = [str(result) for result in run.results + Run.read(ON_H200).results if not result.is_complete]
    wrong += [str(speed) for speed in read_speeds(SPEEDS) if not speed.is_right]
    if wrong:
        raise SystemExit("\n".join(["The docs are left as they were, because of:", *wrong]))
    run.write(RESULTS)
    for page in PAGES:
        page.write_text(redrawn(page, run), encoding="utf-8")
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
