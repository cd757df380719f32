"""Run the whole suite, and write the results file, the tables and the plots that the docs show."""

import argparse
from pathlib import Path

from benchmarks.plots import draw_plots
from benchmarks.speed import HERE, measure_all, read_results, read_rows, write_results
from benchmarks.tables import INVARIANT_GROUPS, with_tables

DOCS = HERE.parent / "docs"
RESULTS = DOCS / "results.json"
PAGES = [HERE.parent / "README.md", DOCS / "performance.md"]


def publish(path: Path) -> None:
    device, results = read_results(path)
    if wrong := [str(result) for result in results if result.failure]:
        raise SystemExit("\n".join(["The docs are left as they were, because of:", *wrong]))
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    draw_plots(DOCS, device, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redraw", action="store_true", help="keep the results file as it is; needs no GPU")
    if not parser.parse_args().redraw:
        cases = read_rows(HERE / "suite.csv") + read_rows(HERE / "extras.csv")
        write_results(RESULTS, measure_all(cases, INVARIANT_GROUPS))
    publish(RESULTS)


if __name__ == "__main__":
    main()
