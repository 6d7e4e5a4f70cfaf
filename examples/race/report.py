"""Says what happened, and whether it was right."""

from collections import Counter

from rich.table import Table

from examples.race import journal


def report(console, tally, entries, runs, problems):
    """Returns the exit status. ``problems`` are those that the caller found."""
    starts = [entry for entry in entries if entry.step == "start"]
    by_trigger = Counter((entry.hook, entry.trigger) for entry in starts)
    console.print(f"Triggers: {len(tally.visits)} visits and {len(tally.ticks)} ticks")
    console.print(f"Runs: {len(starts)}, in {len({entry.pid for entry in starts})} processes\n")
    table = Table("Hook", box=None, pad_edge=False)
    table.add_column("By visit", justify="right", no_wrap=True)
    table.add_column("By tick", justify="right", no_wrap=True)
    table.add_column("Run ids", max_width=36)
    for hook in sorted({entry.hook for entry in starts}):
        ids = _ranges(entry.run_id for entry in starts if entry.hook == hook)
        table.add_row(hook, str(by_trigger[hook, "web"]), str(by_trigger[hook, "tick"]), ids)
    console.print(table, "")

    problems = [*problems, *(f"run {run.id} is {run.status}: {run.error}" for run in runs if run.status != "succeeded")]
    for name, count in (("Repeats", journal.count_repeats), ("Overlaps", journal.count_overlaps)):
        own, stored = count(entries), count(journal.from_store(runs))
        console.print(f"{name + ':':9} {own} in the jobs' own journal, {stored} in the store")
        if own or stored:
            problems.append(f"there were {name.lower()}")
    if sorted(entry.run_id for entry in starts) != sorted(run.id for run in runs):
        problems.append("the journal and the store list different runs")
    if failed := [status for status in tally.visits if status != 200]:
        problems.append(f"{len(failed)} visits failed, the first with {failed[0]}")
    if failed := [status for status in tally.ticks if status]:
        problems.append(f"{len(failed)} ticks failed, the first with status {failed[0]}")

    console.print()
    for problem in problems:
        console.print(f"FAILED: {problem}", style="bold red")
    if not problems:
        console.print("Each event ran once, and each hook ran alone.", style="bold green")
    return 1 if problems else 0


def _ranges(ids):
    spans = []
    for number in sorted(ids):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return " ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
