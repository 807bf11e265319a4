"""Which words made a classifier decide? Integrated gradients (Sundararajan et al. 2017) over `inputs_embeds`.

python examples/integrated_gradients.py [MODEL] [TEXT]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import bertjax

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main(source=SENTIMENT, text="The plot is thin, but the acting is wonderful.", steps=128):
    model = bertjax.load(source, {"compute.dtype": "float32"})
    tokenizer, table = model.tokenizer, model.params["encoder"]["embeddings"]["words"]
    encoding = tokenizer.encode(text)
    ids = np.array(encoding.ids)
    label = int(model(ids[None]).logits.argmax())

    def logits(params, vectors):
        return model.apply(params, {"inputs_embeds": vectors}).logits[:, label]

    # The path leads from a text of nothing but padding, between the same special tokens, to this one.
    blank_ids = np.where(encoding.special_tokens_mask, ids, tokenizer.id_of(tokenizer.special.pad))
    blank, words = table[blank_ids], table[ids]
    path = blank + ((jnp.arange(steps) + 0.5) / steps)[:, None, None] * (words - blank)
    gradients = jax.grad(lambda vectors: logits(model.params, vectors).sum())(path)
    attributions = (gradients.mean(0) * (words - blank)).sum(-1)

    before, after = logits(model.params, jnp.stack([blank, words]))
    for token, attribution in zip(encoding.tokens, attributions, strict=True):
        print(f"{token:>16} {attribution:+.3f}")
    print(
        f"They add up to {attributions.sum():+.3f}; the logit of {model.labels[label]} moved by {after - before:+.3f}"
    )
    return attributions, after - before


if __name__ == "__main__":
    main(*sys.argv[1:3])
