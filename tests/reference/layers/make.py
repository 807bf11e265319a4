"""Run with a Python that has torch and transformers."""

from pathlib import Path

import numpy as np
import torch
import transformers

SIZES = {
    "vocab_size": 11,
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 12,
}

for family in "bert", "roberta", "megatron-bert", "distilbert":
    torch.manual_seed(0)
    width = {"hidden_dim" if family == "distilbert" else "intermediate_size": 12}
    config = transformers.AutoConfig.for_model(family, **SIZES, **width)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    for name, tensor in model.named_parameters():
        tensor.data.normal_(tensor.ndim == 1 and name.endswith("weight"), 0.5)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    positions = torch.tensor([[9, 0, 4, 2, 7], [3, 8, 1, 0, 0]])
    inputs = {"attention_mask": mask, "position_ids": (positions + 1) * mask + 1 if family == "roberta" else positions}
    if family != "distilbert":
        inputs["token_type_ids"] = torch.tensor([[0, 0, 1, 1, 1], [0, 1, 1, 0, 0]])
    tokens = {"input_ids": torch.randint(2, 11, (2, 5)), "inputs_embeds": torch.randn(2, 5, 8)}
    arrays = inputs | tokens
    for name, values in tokens.items():
        outputs = model(**inputs, **{name: values}, output_hidden_states=True, output_attentions=True)
        arrays[f"{name}_hidden"] = torch.stack(outputs.hidden_states)
        arrays[f"{name}_attentions"] = torch.stack(outputs.attentions)
    folder = Path(__file__).with_name(family)
    model.save_pretrained(folder)
    np.savez(folder / "expected.npz", **{name: values.detach().numpy() for name, values in arrays.items()})
