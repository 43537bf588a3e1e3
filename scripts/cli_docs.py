"""Print docs/cli.md, from the commands' own help: python scripts/cli_docs.py > docs/cli.md"""

import click

from callq.cli import main

# These take the flags of `process`, which need not stand four times.
PRESETS = ("run", "listen", "listen-all")


def section(command, name, parent):
    context = click.Context(command, parent, name, terminal_width=116, max_content_width=116)
    text = command.get_help(context)
    if name in PRESETS:
        shared = set(main.commands["process"].get_help(context).split())
        records = [record for option in command.params if (record := option.get_help_record(context))]
        own = [f"  {flag}  {words}" for flag, words in records if not shared.issuperset(words.split())]
        text = "\n\n".join(
            filter(
                None, [text.partition("\n\nPool:")[0], "\n".join(own), "Its other flags are those of `callq process`."]
            )
        )
    print(f"\n## {context.command_path}\n\n```text\n{text}\n```")
    for child_name, child in getattr(command, "commands", {}).items():
        section(child, child_name, context)


print("# Commands\n\nThis page is made from `--help`. [Exit codes](deployment.md#stopping) are the same for all.")
section(main, "callq", None)
