"""Limits on what PyYAML composes: a few lines of aliases can stand for billions of values."""

from typing import Any

import yaml


class TooLarge(yaml.MarkedYAMLError):
    """Too many values, or too deeply nested."""


class BoundedComposer(yaml.composer.Composer):
    """Goes first among a loader's bases."""

    max_depth: int
    max_values: int
    _depth = _composed = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._composed += 1  # keys too
        self._check(self._composed // 2, self._depth, self.peek_event().start_mark)  # type: ignore[attr-defined]
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_document(self) -> Any:
        root = super().compose_document()
        pending: list[tuple[Any, int]] = [(root, 1)]
        count = 0
        while pending:
            node, depth = pending.pop()
            count += 1
            self._check(count + len(pending), depth, node.start_mark)
            if isinstance(node, yaml.SequenceNode):
                pending += ((item, depth + 1) for item in node.value)
            elif isinstance(node, yaml.MappingNode):
                for key, value in node.value:
                    if not isinstance(key, yaml.ScalarNode):
                        raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=key.start_mark)
                    pending.append((value, depth + 1))
        return root

    def _check(self, values: int, depth: int, mark: Any) -> None:
        if depth > self.max_depth:
            raise TooLarge(problem=f"values nest more than {self.max_depth} deep, aliases expanded", problem_mark=mark)
        if values > self.max_values:
            raise TooLarge(problem=f"over {self.max_values:,} values, aliases expanded", problem_mark=mark)
