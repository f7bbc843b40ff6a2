"""A YAML or JSON file as a mapping, which knows the line of each key."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ...errors import ArgumentError
from ..text import open_text, require_text

Keys = Sequence[str | int]

_MOST_BYTES, _DEEPEST = 1_000_000, 32
_NODE_COST, _MOST_COST = 100, 2_000_000  # in characters, with every alias written out
_HINTS = {
    r"^ *\t.*[^,{\[]$": "indent with spaces, not tabs",
    "\xa0": "there is a no-break space here",
    r"(^|\s)(//|/\*)": "a comment must begin with #",
    "^```": "remove the Markdown fence",
}
_TAG = "tag:yaml.org,2002:"
_NUMBERS = {  # YAML 1.1 reads 1e-4 as a word, 010 as eight and 1:30 as ninety
    "int": r"[-+]?[0-9][0-9_]{0,40}$",
    "float": r"[-+]?([0-9][0-9_]{0,40}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._cost = 0
        self._costs: dict[Any, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)  # type: ignore[no-untyped-call]
        if self._depth == _DEEPEST:
            raise yaml.MarkedYAMLError(problem=f"it is nested more than {_DEEPEST} deep", problem_mark=mark)
        before, self._depth = self._cost, self._depth + 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            self._cost += self._costs.get(node, _MOST_COST)  # an unfinished node contains itself
        else:
            self._cost += _NODE_COST + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._costs[node] = self._cost - before
            _require_distinct_keys(node)
        if self._cost > _MOST_COST:
            problem = f"it has too many values for a config{', once its aliases are written out' * is_alias}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG)
        try:
            if kind not in ("map", "seq", "str", "int", "float", "bool", "null"):
                raise ValueError
            if kind == "int":
                return int(node.value.replace("_", ""))
            if kind == "str":  # JSON spells some characters as two halves
                return node.value.encode("utf-16", "surrogatepass").decode("utf-16")
            return super().construct_object(node, deep)
        except (ValueError, AttributeError, LookupError):
            problem = f"this value cannot be read as {kind}, expected plain YAML or JSON"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


for _kind, _pattern in _NUMBERS.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(_pattern), list("+-.0123456789"))


def _require_distinct_keys(node: yaml.Node) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if isinstance(key, yaml.ScalarNode):
            if key.value in lines:
                problem = f"{key.value} is given twice, here and on line {lines[key.value]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1


def parse(text: str, source: object) -> tuple[Any, Any]:
    """The value, and the nodes that it was made from. JSON is YAML, but for its tabs."""
    is_json = text.lstrip().startswith("{")
    try:
        loader = _Loader(text.replace("\t", " ") if is_json else text)
        node = loader.get_single_node()
        return node and loader.construct_document(node), node
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ArgumentError(f"{source}:{line}: it has the control character {error.character:#x}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f"{error.context} on line {error.context_mark.line + 1}, " if error.context_mark else ""
        near = "\n".join(text.split("\n")[max(0, line - 2) : line])
        hint = "".join(f"; {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, near, re.MULTILINE))
        raise ArgumentError(f"{source}:{line}: {context}{error.problem}{hint}") from None


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        with open_text(path) as file:
            text = file.read(_MOST_BYTES + 1)
        if max(len(text), path.stat().st_size) > _MOST_BYTES:
            raise ArgumentError(f"{path} is larger than 1 MB, expected a config")
        require_text(text, path, 1)
        self.content, self._root = parse(text, path)
        if not isinstance(self.content, dict):
            found = "it is empty" if self.content is None else f"it holds {self.content!r:.40}"
            raise ArgumentError(f"{path}:1: {found}, expected lines of the form `key: value`")

    def where(self, keys: Keys) -> str:
        """The file and line of the innermost of these keys that it has."""
        node, line = self._root, 0
        for wanted in keys:
            if isinstance(node, yaml.SequenceNode) and isinstance(wanted, int) and wanted < len(node.value):
                node = node.value[wanted]
                line = node.start_mark.line
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if key.value == str(wanted):
                        node, line = value, key.start_mark.line
        return f"{self.path}:{line + 1}"

    def find(self, name: str) -> Path | None:
        """What it names by a path, which may start from its own folder or from the current one."""
        places = (Path(folder, Path(name).expanduser()).absolute() for folder in (self.path.parent, "."))
        found = list({path.resolve(): path for path in places if path.exists()}.values())
        if len(found) > 1:
            raise ArgumentError(f"{name!r} may be {found[0]} or {found[1]}; give its whole path")
        return found[0] if found else None
