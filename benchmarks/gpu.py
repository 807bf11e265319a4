"""`bertjax bench` beside PyTorch (bf16 autocast, SDPA, fused AdamW, `torch.compile`) on one NVIDIA GPU.

Both sides take the reference workload's step on made-up tokens, and both project onto the vocabulary only at the
masked positions. Each runs in a process of its own, so that neither holds the other's memory.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path


def torch_step_ms(options: argparse.Namespace) -> float:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.BertConfig(
        num_hidden_layers=options.layers,
        attention_probs_dropout_prob=options.attention_dropout,
        attn_implementation="sdpa",
    )
    model = transformers.BertForMaskedLM(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = torch.randint(config.vocab_size, (options.tokens // options.length, options.length), device=device)
    masked = torch.rand(ids.shape, device=device).argsort(1)[:, : options.length * 20 // 128]

    @torch.compile
    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            hidden = model.bert(ids).last_hidden_state
            logits = model.cls(hidden.gather(1, masked[..., None].expand(-1, -1, config.hidden_size)))
        return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), ids.gather(1, masked).flatten())

    def run(steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            loss().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        getattr(torch, device).synchronize()
        return 1000 * (time.perf_counter() - began) / steps

    run(3)
    return run(options.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, choices=[128, 512], default=128)
    parser.add_argument("--tokens", type=int, default=32768, help="a step")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--attention-dropout", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--torch-side", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.torch_side:
        print(torch_step_ms(options))
        return

    def output(*command: object) -> str:
        return subprocess.check_output(
            list(map(str, command)), env={"CUDA_VISIBLE_DEVICES": "0", **os.environ}, text=True
        )

    config = Path(__file__).parents[1] / f"configs/reference_{options.length}.toml"
    keys = [
        f"train.batch_size={options.tokens // options.length}",
        f"architecture.num_layers={options.layers}",
        f"architecture.attention_dropout={options.attention_dropout}",
    ]
    ours = json.loads(
        output(sys.executable, "-m", "bertjax", "bench", config, *keys, "--steps", options.steps, "--json")
    )
    theirs = float(output(options.torch_python, __file__, *sys.argv[1:], "--torch-side"))
    print(f"{ours['devices']}, {ours['workload']}")
    print(f"bertjax {ours['step_ms']:.1f} ms a step, PyTorch {theirs:.1f} ms, {theirs / ours['step_ms']:.2f}x")


if __name__ == "__main__":
    main()
