"""Small labelled examples for every task, in the words of the reference vocabulary."""

import json

import numpy as np

from tests.support.helpers import TOPICS, WORDS


def sentence(rng, *words, most=6):
    return " ".join(rng.permutation([*words, *rng.choice(WORDS, rng.integers(1, most))]))


def example(task, rng, index):
    """The label always follows from the topic words, so that a tiny model can learn it."""
    topic = TOPICS[index % 3]
    text = sentence(rng, topic)
    match task:
        case "classify":
            return {"text": text, "label": topic}
        case "regress":
            return {"text": text, "text_pair": sentence(rng), "score": index % 3 / 2}
        case "multilabel":
            topics = [one for one in TOPICS if rng.random() < 0.5]
            return {"text": sentence(rng, *topics), "labels": topics}
        case "choice":
            options = [sentence(rng, most=3) for _ in range(rng.integers(1, 4))]
            options.insert(label := int(rng.integers(len(options) + 1)), sentence(rng, topic, most=3))
            return {"context": sentence(rng, most=3), "options": options, "label": label}
        case "tag":
            words = sentence(rng, topic, most=40).split()
            return {"tokens": words, "tags": [f"B-{word}" if word in TOPICS else "O" for word in words]}
        case "span":
            context = sentence(rng, *[topic] * (index % 4 > 0), most=40)
            found = [topic] if topic in context else []
            answers = {"text": found, "answer_start": [context.index(one) for one in found]}
            return {"id": str(index), "question": "what", "context": context, "answers": answers}
        case "embed":
            negative = sentence(rng, TOPICS[index % 3 - 1])
            return {"anchor": text, "positive": sentence(rng, topic), "negative": negative}
        case "embed_scored":
            other = TOPICS[rng.integers(3)]
            return {"sentence1": text, "sentence2": sentence(rng, other), "score": float(other == topic)}


def examples(task, count, seed=0):
    rng = np.random.default_rng(seed)
    return [example(task, rng, index) for index in range(count)]


def write_examples(path, task, count, seed=0):
    path.write_text("".join(json.dumps(one) + "\n" for one in examples(task, count, seed)))
    return path
