"""HTML and SVG as a tree, so that only the serialiser ever writes markup."""

from xml.etree.ElementTree import Element


def element(tag: str, *content: Element | str, **attributes: object) -> Element:
    """It holds one text, or elements. `class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    node = Element(tag, {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()})
    for part in content:
        if isinstance(part, str):
            node.text = part
        else:
            node.append(part)
    return node
