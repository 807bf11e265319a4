"""Only inference/ may use the private members of `Model`. Everything else goes through a `Predictor`."""

import ast
import dataclasses
from pathlib import Path

import bertjax

PACKAGE = Path(bertjax.__file__).parent
MEMBERS = {*vars(bertjax.Model), *(field.name for field in dataclasses.fields(bertjax.Model))}
PRIVATE = {name for name in MEMBERS if name.startswith("_") and not name.endswith("__")}


def private_uses(source):
    """Another class may have a private member of the same name, which it reaches through `self`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr in PRIVATE and ast.unparse(node.value) != "self":
            yield node.attr
        elif isinstance(node, ast.keyword) and node.arg in PRIVATE:
            yield node.arg


def test_a_use_is_found():
    source = "self._encode(); self.model._placed_params; replace(model, _read_from=())"
    assert sorted(private_uses(source)) == ["_placed_params", "_read_from"]


def test_nothing_outside_inference_uses_a_private_member():
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "inference"]
    assert [(path.name, name) for path in outside for name in private_uses(path.read_text("utf-8"))] == []
