"""Reads YAML files and KEY=VALUE words into trees."""

import codecs
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.error import MarkedYAMLError

from launcher.config.placeholders import BEST
from launcher.config.section import Key, dotted
from launcher.config.tree import Origin, Tree
from launcher.errors import UserError

MAX_FILE_BYTES = 2**20
MAX_VALUES = 50_000
MAX_DEPTH = 40

_TEXT = ("str", "timestamp", "value", "merge")
# Text that is pasted from a web page has these, and YAML takes them for part of a key.
_NO_BREAK_SPACE = re.compile(r"^[ -]*(?:[\w.-]+:)?\xa0", re.MULTILINE)


def read_file(path: Path) -> Tree:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than 1 MB, so it is not a config. Keep data in files of its own.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        if match := _NO_BREAK_SPACE.search(text):
            line = text.count("\n", 0, match.start()) + 1
            raise UserError(f"{path}:{line}: this line has a no-break space. Type its spaces anew.")
        node = YAML(typ="safe", pure=True).compose(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except MarkedYAMLError as error:
        hint = " Use spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise UserError(f"{path}:{error.problem_mark.line + 1}: not valid YAML: {error.problem}.{hint}") from None
    except (YAMLError, RecursionError) as error:
        raise UserError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None
    reader = _Reader(str(path), path.absolute().parent, numbered=True)
    values = None if node is None else reader.read(node, ())
    if not isinstance(values, dict | None):
        raise UserError(f"{path}:1: expected lines of `key: value`, such as `job: my_job.py:Mine`.")
    return Tree(values or {}, {(): Origin(str(path), reader.folder), **reader.origins})


def read_override(word: str) -> Tree:
    """Reads a word such as `train.steps=1e5`, `params.sizes=[8, 16]` or `params.note=any text: even # this`."""
    name, equals, text = word.partition("=")
    key = tuple(name.strip().split("."))
    if not equals or not all(key):
        raise UserError(f"{word!r} is not an override. Write KEY=VALUE, such as train.steps=100.")
    if not text:  # most likely a shell variable that is not set
        raise UserError(f"the command line: {name} has no value. To unset it, write {name}=null.")
    yaml = YAML(typ="safe", pure=True)
    node = ScalarNode(yaml.resolver.resolve(ScalarNode, text, (True, False)), text)
    if text.startswith(("[", "{", "'", '"')) and text != BEST:
        try:
            node = yaml.compose(text)
        except (YAMLError, RecursionError):
            node = ScalarNode("tag:yaml.org,2002:str", text)
    reader = _Reader("the command line", Path.cwd(), numbered=False)
    tree = Tree(origins=reader.origins)
    tree.put(key, reader.read(node, key))
    for length in range(1, len(key)):
        tree.origins[key[:length]] = Origin(reader.source, reader.folder)
    return tree


def _kind(node: Node) -> str:
    return str(node.tag).removeprefix("tag:yaml.org,2002:")


class _Reader:
    """Turns YAML nodes into plain values. ruamel's own loader would drop the lines and expand aliases without end."""

    def __init__(self, source: str, folder: Path, numbered: bool) -> None:
        self.source, self.folder, self.numbered = source, folder, numbered
        self.origins: dict[Key, Origin] = {}
        self.count = 0
        self.constructor = YAML(typ="safe", pure=True).constructor

    def place(self, node: Node) -> str:
        return f"{self.source}:{node.start_mark.line + 1}" if self.numbered else self.source

    def read(self, node: Node, key: Key, name_node: Node | None = None, depth: int = 0) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or depth > MAX_DEPTH:
            raise UserError(
                f"{self.place(node)}: the config expands to over {MAX_VALUES:,} values or {MAX_DEPTH} levels. "
                "Remove the aliases that repeat or contain each other."
            )
        if _kind(node) not in (*_TEXT, "int", "float", "bool", "null", "map", "seq"):
            raise UserError(
                f"{self.place(node)}: the tag {_kind(node)} is not supported. Remove it, or quote the text."
            )
        text = node.value if isinstance(node, ScalarNode) else None
        self.origins[key] = Origin(self.place(name_node or node), self.folder, text)
        if isinstance(node, MappingNode):
            return self.mapping(node, key, depth + 1)
        if isinstance(node, SequenceNode):
            return [self.read(item, (*key, index), None, depth + 1) for index, item in enumerate(node.value)]
        return self.scalar(node)

    def mapping(self, node: MappingNode, key: Key, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        seen: dict[str, Node] = {}
        # `<<: *anchor` goes first, so that the mapping's own keys win.
        for name_node, item in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            name = name_node.value
            if not isinstance(name, str):
                raise UserError(f"{self.place(name_node)}: a key must be plain text.")
            if name in seen:
                raise UserError(
                    f"{self.place(name_node)}: {dotted((*key, name))} is set twice; it is also at "
                    f"{self.place(seen[name])}. Keep one of them."
                )
            seen[name] = name_node
            if name != "<<":
                values[name] = self.read(item, (*key, name), name_node, depth)
                continue
            for base in reversed(item.value if isinstance(item, SequenceNode) else [item]):
                if not isinstance(base, MappingNode):
                    raise UserError(f"{self.place(name_node)}: `<<` takes a mapping, or a list of them.")
                values |= self.read(base, key, None, depth)
        return values

    def scalar(self, node: Node) -> Any:
        if _kind(node) in _TEXT:
            return node.value
        try:
            return self.constructor.construct_object(node)
        except (ValueError, LookupError):
            return node.value
