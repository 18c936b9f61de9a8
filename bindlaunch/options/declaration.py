"""How options are declared: each is one annotated field of a record, and its default is the field's.

    cpu: Annotated[Literal["auto", "off"], Option("POLICY", "which cores a rank gets")] = "auto"

A `Literal` gives the choices and a `bool` makes a flag. A field that is another such record holds a group of options.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from bindlaunch.errors import InputError, excerpt, suggestion
from bindlaunch.options import values

# Options as they were typed: True for a flag, and several texts for one that may be repeated. Commands layer these
# and write them into scripts and manifests, but only `read` looks inside.
Given = Mapping[str, Union[str, bool, tuple[str, ...]]]
Entry = TypeVar("Entry")
Record = TypeVar("Record", bound=NamedTuple)


class Option(NamedTuple):
    metavar: str = ""  # none for a flag
    help: str = ""  # none for those that are only there for other launchers' command lines
    parse: Callable[[str], object] = values.nonempty  # None leaves the default
    aliases: tuple[str, ...] = ()
    repeats: bool = False
    in_trials: bool = False  # marks the options of supervision that a sweep takes too
    name: str = ""  # that of its field

    @property
    def flag(self) -> str:
        return flag_of(self.name)


Options = Mapping[str, Option]
FORMAT = Option("FORMAT", "{choices}")
TableOrJson = Literal["table", "json"]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def options_of(*records: type[NamedTuple]) -> dict[str, Option]:
    """Return the options of these records and of their groups, by name."""
    found: dict[str, Option] = {}
    for record in records:
        for entry in _fields(record).values():
            found.update({entry.name: entry} if isinstance(entry, Option) else options_of(entry))
    return found


@cache
def _fields(record: type[NamedTuple]) -> dict[str, Union[Option, type[NamedTuple]]]:
    return {
        field: _completed(field, *get_args(hint)) if get_args(hint) else hint
        for field, hint in record.__annotations__.items()
    }


def _completed(field: str, kind: object, option: Option) -> Option:
    option = option._replace(name=field.rstrip("_"))  # `try_` stands for --try
    literal = next((each for each in (kind, *get_args(kind)) if get_origin(each) is Literal), None)
    if not (choices := get_args(literal)):
        return option
    return option._replace(
        metavar=option.metavar or "|".join(choices),
        help=option.help.replace("{choices}", ", ".join(choices)),
        parse=values.one_of(*choices) if option.parse is values.nonempty else option.parse,
    )


def read(record: type[Record], given: Given) -> Record:
    """Return the record with those of the given options that it declares."""
    fields: dict[str, Any] = {}
    for field, entry in _fields(record).items():
        if not isinstance(entry, Option):
            fields[field] = read(entry, given)
        elif entry.name in given and (value := value_of(entry, given[entry.name])) is not None:
            fields[field] = value
    return record(**fields)  # type: ignore[call-overload,no-any-return]


def value_of(option: Option, typed: Union[str, bool, tuple[str, ...]]) -> object:
    try:
        if isinstance(typed, bool):
            return typed or None
        return option.parse(typed) if isinstance(typed, str) else tuple(map(option.parse, typed))
    except InputError as error:
        raise error.about(option.flag) from None


def with_defaults(record: Record, defaults: Record) -> Record:
    """Fill in what the record leaves open."""
    fields = {}
    for (field, entry), value, other in zip(_fields(type(record)).items(), record, defaults):
        if not isinstance(entry, Option):
            fields[field] = with_defaults(value, other)
        elif value == record._field_defaults[field]:
            fields[field] = other
    return record._replace(**fields)


def chosen(record: NamedTuple) -> Iterator[tuple[Option, object]]:
    """Yield the options in which the record differs from its defaults."""
    for (field, entry), value in zip(_fields(type(record)).items(), record):
        if not isinstance(entry, Option):
            yield from chosen(value)
        elif value != record._field_defaults[field]:
            yield entry, value


def given_by(*records: NamedTuple) -> Given:
    """Return what would have to be typed for these records."""
    return {option.name: _spelled(option, value) for record in records for option, value in chosen(record)}


def as_given(keywords: Mapping[str, object], options: Options) -> Given:
    """Spell Python's or YAML's values as they would be typed."""
    spellings = {alias[2:].replace("-", "_"): option for option in options.values() for alias in option.aliases}
    given = {}
    for key, value in keywords.items():
        name = key.lstrip("-").replace("-", "_")
        option = options.get(name) or (spellings.get(name) if name else None)
        if option is None:
            raise InputError(f"{excerpt(key)} is not an option here", remedy=suggestion(name, list(options)))
        if value is None or (value is False and not option.metavar):
            continue
        if isinstance(value, bool) == bool(option.metavar):
            raise InputError(f"{option.flag} takes {option.metavar or 'true or false'}, not {excerpt(value)}")
        given[option.name] = _spelled(option, value)
    return given


def _spelled(option: Option, value: object) -> Union[str, bool, tuple[str, ...]]:
    if isinstance(value, Mapping) and option.repeats:
        value = [f"{name}={as_word(each)}" for name, each in value.items()]
    if isinstance(value, (list, tuple)) and option.parse is values.command:
        return " ".join("'" + as_word(word).replace("'", "'\\''") + "'" for word in value)
    items = value if isinstance(value, Iterable) and not isinstance(value, (str, bytes)) else [value]
    texts = tuple(map(as_word, items))
    return texts if option.repeats else ",".join(texts) if option.metavar else True


def as_word(value: object) -> str:
    if isinstance(value, (bytes, os.PathLike)):
        return os.fsdecode(value)
    return value.name if isinstance(value, Enum) and isinstance(value, int) else str(value)  # a signal


def as_words(given: Given) -> list[str]:
    """Return the command line that gives these options."""
    words = []
    for name, typed in given.items():
        if isinstance(typed, bool):
            words.append(flag_of(name))
        else:
            words += [f"{flag_of(name)}={text}" for text in ([typed] if isinstance(typed, str) else typed)]
    return words


def among(entries: Mapping[str, Entry], others: Mapping[str, object]) -> dict[str, Entry]:
    return {name: entry for name, entry in entries.items() if name in others}


def without(entries: Mapping[str, Entry], others: Mapping[str, object]) -> dict[str, Entry]:
    return {name: entry for name, entry in entries.items() if name not in others}
