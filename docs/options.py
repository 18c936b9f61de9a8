"""Print the reference of options from their declarations: `python docs/options.py > docs/options.rst`."""

import re
import sys
from textwrap import fill

from bindlaunch.cli import registry
from bindlaunch.cli.command import Command

HEAD = """\
.. Made by docs/options.py from the options' declarations. Change those, and run it again.

Options
=======

Options take dashes or underscores, and no abbreviations. Where a default is shown, it is the first value or stands in
parentheses. A TIME is in seconds, or like ``90s``, ``5m``, ``1h30m`` or ``1:30:00``. ``bindlaunch COMMAND --help-all``
prints the same for one command.
"""


def commands():
    for name in registry.COMMANDS:
        found = registry.load(name)
        if isinstance(found, Command):
            yield name, found
        else:
            yield from ((f"{name} {word}", command) for word, command in found.items())


def heading(title, line):
    return f"{title}\n{line * len(title)}\n"


def wrapped(text, indent=""):
    return fill(text, 120, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False) + "\n"


def as_text(help_):
    """Mark options and commands as literal, or Sphinx would print two dashes as one."""
    return re.sub(r"`([^`]+)`|(--\w[\w=-]*|\(\?P<\w+>\.\.\.\))", lambda found: f"``{found[1] or found[2]}``", help_)


def flags(options):
    return ", ".join(f"``{option.flag}``" for option in options)


def entry(option):
    spellings = ", ".join([*option.aliases, f"{option.flag} {option.metavar}".strip()])
    return f"``{spellings}``\n" + wrapped(as_text(option.help) + " (may be repeated)" * option.repeats, "    ")


def shared(command, other_name, other, first_in):
    """Name the options that are explained under the other command, by whole sections where all of one are taken."""
    taken = [each for each in command.options.values() if each.help and first_in.get(each) == other_name]
    whole = {title: set(options.values()) for title, options in other.sections.items()}
    whole = {title: options for title, options in whole.items() if options <= set(taken) and len(other.sections) > 1}
    rest = [each for each in taken if not any(each in options for options in whole.values())]
    names = [*(f"all of *{title}*" for title in whole), *filter(None, [flags(rest)])]
    return [wrapped(f"As in `{other_name}`_: {', '.join(names)}.")] if names else []


def page():
    parts, first_in, earlier = [HEAD], {}, {}
    for name, command in commands():
        usage = f"bindlaunch {name} {command.usage}".replace("\n       ", "\n   ").rstrip()
        summary = "" if " " in name else registry.COMMANDS[name][1]
        parts += [heading(name, "-"), f"{as_text(summary[:1].upper() + summary[1:])}::\n\n   {usage}\n"]
        for other_name, other in earlier.items():
            parts += shared(command, other_name, other, first_in)
        for title, options in command.sections.items():
            own = [option for option in options.values() if option not in first_in]
            if own and len(command.sections) > 1:
                parts.append(f".. rubric:: {title}\n")
            if explained := [option for option in own if option.help]:
                parts.append("".join(map(entry, explained)))
            if bare := [option for option in own if not option.help]:
                parts.append(wrapped(f"For their lines (:doc:`migration`), and for our own scripts: {flags(bare)}."))
            first_in.update(dict.fromkeys(own, name))
        earlier[name] = command
    return "\n".join(parts)


if __name__ == "__main__":
    sys.stdout.write(page())
