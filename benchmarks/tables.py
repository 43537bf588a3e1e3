"""The results as Markdown tables, padded so that they also read well in a terminal."""

from targets import RATES, TARGETS

COLUMNS = {
    "drain": ("Drain /s", ",.0f"),
    "push": ("Push /s", ",.0f"),
    "bulk": ("Bulk push /s", ",.0f"),
    "latency": ("To start, ms", ".2f"),
    "startup": ("First push, ms", ".0f"),
    "memory": ("Idle MiB", ".1f"),
}


def figures_table(results, measures):
    rows = [["Queue", "Store", "Delivery", *(COLUMNS[measure][0] for measure in measures)]]
    for contender, row in results.items():
        figures = [format(row[measure], COLUMNS[measure][1]) for measure in measures]
        rows.append([contender.label, contender.store, contender.guarantee, *figures])
    return markdown(rows, text_columns=3)


def targets_table(results):
    rows = [["callq", "Against", "Ratio", "Target", "Result"]]
    for target in TARGETS:
        if comparison := target.compare(results):
            rival, ratio = comparison
            goal = verdict = ""
            if target.goal is not None:
                goal = f"{'>=' if target.measure in RATES else '<='} {target.goal}"
                verdict = "met" if target.met_by(ratio) else "MISSED"
            rows.append([target.title, f"{rival.label} on {rival.store}", f"{ratio:.2f}", goal, verdict])
    return markdown(rows, text_columns=2) if len(rows) > 1 else ""


def markdown(rows, text_columns):
    """The first row is the heading. Columns after the text ones are aligned to the right."""
    columns = []
    for index, cells in enumerate(zip(*rows, strict=True)):
        width = max(map(len, cells))
        pad, rule = (str.ljust, "-" * width) if index < text_columns else (str.rjust, ":".rjust(width, "-"))
        columns.append([pad(cell, width) for cell in (cells[0], rule, *cells[1:])])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))
