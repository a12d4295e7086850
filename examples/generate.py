"""Generates text with a MoE model whose experts are spread over the ranks. Each rank has its own prompt.

    torchrun --nproc-per-node 3 examples/generate.py MODEL --replicas 2 "A first prompt" "A second" "A third"

Each rank prints its process id, and then its tokens as they come. Kill one, and the others go on with the tokens that
they would have had. If MODEL has no tokenizer, a prompt is token ids with spaces between them.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, or a model's name on the Hub")
    parser.add_argument("prompts", nargs="*", help="one for each rank; too few are used in turn")
    parser.add_argument("--replicas", type=int, default=2, help="ranks that hold each expert (default: 2)")
    parser.add_argument("--tokens", type=int, default=32, help="the most new tokens (default: 32)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda where there is a GPU")
    arguments = parser.parse_intermixed_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    return arguments


def say(rank: int, text: str) -> None:
    os.write(sys.stdout.fileno(), f"rank {rank}: {text}\n".encode())  # in one piece, since the ranks share the output


class Printer:
    """A streamer for generate, which gives it the prompt and then each token."""

    def __init__(self, rank: int) -> None:
        self.rank, self.count = rank, 0

    def put(self, tokens: Any) -> None:
        if self.count:
            say(self.rank, f"token {self.count} is {tokens.item()}")
        self.count += 1

    def end(self) -> None:
        pass


def generate(arguments: argparse.Namespace) -> None:
    # These come after the fork, because they may start threads.
    import epmesh
    import torch
    import torch.distributed as dist
    import transformers

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    say(rank, f"process {os.getpid()}")
    on_gpu = arguments.device == "cuda" or arguments.device is None and torch.cuda.is_available()
    device = f"cuda:{int(os.environ['LOCAL_RANK']) % max(1, torch.cuda.device_count())}" if on_gpu else "cpu"
    transformers.logging.disable_progress_bar()

    model = epmesh.transformers.from_pretrained(arguments.model, device=device, replicas=arguments.replicas)

    folder = Path(arguments.model)
    has_tokenizer = not folder.is_dir() or any(folder.glob("tokenizer*"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model) if has_tokenizer else None
    prompts = arguments.prompts or ["Once upon a time" if tokenizer else f"1 2 {3 + rank}"]
    prompt = prompts[rank % len(prompts)]
    ids = torch.tensor(
        [tokenizer.encode(prompt) if tokenizer else [int(word) for word in prompt.split()]], device=device
    )
    tokens = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=arguments.tokens,
        do_sample=False,
        streamer=Printer(rank),
    )[0]
    say(rank, f"result {tokenizer.decode(tokens) if tokenizer else tokens.tolist()!r}")

    epmesh.transformers.close(model)  # serves this rank's experts until the others have finished too
    dist.destroy_process_group()


def main() -> int:
    arguments = parse_arguments()
    # torchrun ends all its workers when one dies. So the worker only waits, and the rank is its child.
    child = os.fork()
    if child == 0:
        generate(arguments)
        return 0
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        say(int(os.environ["RANK"]), f"killed by signal {-status}")
    return max(status, 0)


if __name__ == "__main__":
    sys.exit(main())
