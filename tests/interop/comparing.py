import numpy as np

ENCODED = {"last_hidden_state", "pooler_output"}
# Sizes unlike the reference checkpoints', under Transformers' and PaddleNLP's keys.
SIZES = {
    "vocab_size": 41,
    "hidden_size": 30,
    "num_hidden_layers": 11,
    "num_attention_heads": 6,
    "intermediate_size": 22,
    "max_position_embeddings": 19,
}


def random_inputs(types=2, pad=0, choices=False):
    rng = np.random.default_rng(0)
    mask = (np.arange(9) < np.array([[9], [6], [2], [8]])).astype(int)
    inputs = {
        "input_ids": np.where(mask, rng.integers(5, 37, mask.shape), pad),
        "attention_mask": mask,
        "token_type_ids": rng.integers(0, max(types, 1), mask.shape),
    }
    return {name: rows.reshape(2, 2, 9) if choices else rows for name, rows in inputs.items()}


def errors(model, inputs, theirs):
    """For each of their outputs, the largest difference from ours on real tokens, and the largest value."""
    ours, is_real, found = model(**inputs), inputs["attention_mask"] == 1, {}
    for name in [name for name in theirs if hasattr(ours, name)]:
        real = is_real if theirs[name].shape[:2] == is_real.shape else ...
        assert getattr(ours, name).shape == theirs[name].shape, name
        found[name] = np.abs(getattr(ours, name) - theirs[name])[real].max(), np.abs(theirs[name][real]).max()
    return found


def assert_same_outputs(model, inputs, theirs):
    found = errors(model, inputs, theirs)
    has_head = model.params.get("heads", {}).keys() - {"pooler"}
    assert found.keys() - ENCODED if has_head else found
    assert all(error < 5e-5 for error, _ in found.values()), found


def assert_same_ids(tokenizer, texts, theirs):
    ours = [tokenizer.encode(*([text] if isinstance(text, str) else text)).ids for text in texts]
    assert ours == [theirs[str(index)].tolist() for index in range(len(texts))]
