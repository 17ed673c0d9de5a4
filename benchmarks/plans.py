"""Prints the table of docs/planning.md: each plan that is found against the best by hand, both by dry run."""

import sys

import hyper_parallel as hp
from benchmarks.plan_cases import CASES
from hyper_parallel.search.subject import Subject


def row(name: str) -> str:
    case = CASES[name]()
    found = hp.find_plan(case.model, case.step, case.mesh, memory=case.memory, bandwidth=case.bandwidth).report
    subject = Subject(case.model, case.step)
    reports = {label: subject.dry_run(plan, found.mesh, found.machine) for label, plan in case.by_hand()}
    fitting = {label: each.step_seconds for label, each in reports.items() if each.memory.peak <= case.memory}
    best = min(fitting, key=fitting.get)
    mesh = " x ".join(map(str, case.mesh.values()))
    cells = (
        *(name, mesh, f"{found.memory.peak / 1e9:.0f} of {case.memory / 1e9:.0f}", f"{found.step_seconds:.3g}"),
        *(f"{fitting[best]:.3g}", f"{best} ({len(fitting)} of {len(reports)} fit)"),
    )
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| model | mesh | peak, GB | found, s | by hand, s | the best by hand |")
    print("| --- | --- | --: | --: | --: | --- |")
    for name in (name for name in CASES if all(word.lower() in name.lower() for word in sys.argv[1:])):
        print(row(name), flush=True)
