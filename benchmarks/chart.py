"""The drain rates as an SVG bar chart."""

from html import escape

WIDTH, ROW, BAR_LEFT, LONGEST_BAR = 720, 24, 180, 465
# Mid-tones on no background read on light and dark pages alike. An image cannot know which it is on.
TEXT, OURS, THEIRS = "#768390", "#2f81f7", "#909dab"


def drain_chart(results):
    rates = {contender: row["drain"] for contender, row in results.items()}
    scale = LONGEST_BAR / max(rates.values())
    shapes, y = [], 0
    for store in dict.fromkeys(contender.store for contender in rates):
        y += ROW
        shapes.append(f'<text x="8" y="{y}" font-weight="600">No-op jobs a second, one worker, on {store}</text>')
        for contender in sorted(rates, key=rates.get, reverse=True):
            if contender.store == store:
                y += ROW
                shapes += bar(contender, rates[contender], scale, y)
        y += ROW // 2
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}" role="img"'
        f' font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13" fill="{TEXT}">'
    )
    return "\n".join([opening, "<title>Jobs a second for callq and its peers</title>", *shapes, "</svg>\n"])


def bar(contender, rate, scale, y):
    length = max(1, round(rate * scale))
    colour = OURS if contender.library == "callq" else THEIRS
    return [
        f'<text x="{BAR_LEFT - 8}" y="{y}" text-anchor="end">{escape(contender.label)}</text>',
        f'<rect x="{BAR_LEFT}" y="{y - 13}" width="{length}" height="17" rx="2" fill="{colour}"/>',
        f'<text x="{BAR_LEFT + length + 6}" y="{y}">{rate:,.0f}</text>',
    ]
