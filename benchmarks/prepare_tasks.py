"""Write the files behind the results in docs/tasks.md: COPA as JSON Lines, and a split of a SQuAD file."""

import argparse
import json
from pathlib import Path
from xml.etree import ElementTree

QUESTIONS = {"cause": "What was the cause?", "effect": "What happened as a result?"}


def convert_copa(source: Path, destination: Path) -> None:
    records = [
        {
            "premise": item.findtext("p"),
            "question": QUESTIONS[item.attrib["asks-for"]],
            "options": [item.findtext("a1"), item.findtext("a2")],
            "label": int(item.attrib["most-plausible-alternative"]) - 1,
        }
        for item in ElementTree.parse(source).iter("item")
    ]
    destination.write_text("".join(json.dumps(record) + "\n" for record in records))


def split_squad(source: Path, folder: Path) -> None:
    """Every fourth article is held out."""
    articles = json.loads(source.read_text(encoding="utf-8"))["data"]
    for name, is_held_out in ("train", False), ("test", True):
        own = [article for index, article in enumerate(articles) if (index % 4 == 3) == is_held_out]
        (folder / f"{name}.json").write_text(json.dumps({"data": own}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["copa", "squad"])
    parser.add_argument("source", type=Path, help="the folder with COPA's XML files, or a SQuAD file")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.kind == "copa":
        convert_copa(options.source / "copa-dev.xml", options.folder / "train.jsonl")
        convert_copa(options.source / "copa-test.xml", options.folder / "test.jsonl")
    else:
        split_squad(options.source, options.folder)


if __name__ == "__main__":
    main()
