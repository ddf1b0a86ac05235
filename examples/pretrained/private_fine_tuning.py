"""A whole private run: fine-tunes a pretrained transformer, and reports the epsilon that it spent.

    python private_fine_tuning.py
    torchrun --standalone --nproc-per-node 2 private_fine_tuning.py

It needs `pip install transformers opacus tqdm`; Opacus only does the accounting. It downloads a
model of 90 MB, by Reimers and others under the Apache licence. The reviews are made up. torch's
generator is not cryptographic, which a run on real secrets should consider.
"""

import argparse
import itertools
import os
import secrets

import torch
import torch.distributed as dist
from opacus.accountants import PRVAccountant
from opacus.accountants.utils import get_noise_multiplier
from torch import Tensor, nn
from torch.func import functional_call
from tqdm import trange
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from torch_batchrules import clipped_grad

NAME = "sentence-transformers/all-MiniLM-L6-v2"
MAX_NORM, DELTA, LEARNING_RATE = 1.0, 1e-5, 3e-3
Tensors = dict[str, Tensor]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes a transformer privately.")
    add = parser.add_argument
    add("--epsilon", type=float, default=8, help="the privacy budget of the whole run")
    add("--steps", type=int, default=24)
    add("--batch", type=int, default=96, help="the expected size of a batch, over all processes")
    add("--seed", type=int, help="for a run that can be repeated, and so is not private")
    add("--compile", action="store_true")
    args = parser.parse_args()
    if min(args.epsilon, args.steps, args.batch) <= 0:
        parser.error("--epsilon, --steps and --batch must be positive")
    return args


def made_up_reviews() -> tuple[Tensors, Tensors]:
    """Returns padded reviews with their labels, for training and for testing."""
    things = ["film", "hotel", "book", "soup", "concert", "bicycle", "museum", "ferry", "lecture"]
    bad = ["awful", "a waste of time", "dull", "broken", "a let-down", "hard to bear"]
    good = ["superb", "a joy", "lovely", "great fun", "worth every penny", "perfect"]
    starts = ["The", "Our", "Their new", "I think that the"]
    ends = [".", "!", ", they say.", " once again.", ", as I told my friends."]
    reviews = list(itertools.product(starts, things, bad + good, ends))
    texts = [f"{start} {thing} was {verdict}{end}" for start, thing, verdict, end in reviews]
    data = dict(AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt"))
    data["labels"] = torch.tensor([int(verdict in good) for _, _, verdict, _ in reviews])
    is_held_out = torch.tensor([thing == things[-1] for _, thing, _, _ in reviews])
    return rows_of(data, ~is_held_out), rows_of(data, is_held_out)


def rows_of(data: Tensors, rows: Tensor | slice) -> Tensors:
    return {name: t[rows] for name, t in data.items()}


def make_model() -> nn.Module:
    """Only the last two layers and the classifier train, since noise grows with their size."""
    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
    model.base_model.embeddings.requires_grad_(False)
    model.base_model.encoder.layer[:-2].requires_grad_(False)
    trained: nn.Module = model.train()
    return nn.parallel.DistributedDataParallel(trained) if dist.is_initialized() else trained


def train(args: argparse.Namespace, rank: int, processes: int) -> None:
    # Each process draws its own batches and dropout. All get the whole sum of gradients, so they
    # must add the same noise to it.
    seed = torch.tensor(secrets.randbits(62) if args.seed is None else args.seed)
    if dist.is_initialized():
        dist.broadcast(seed, 0)
    noise_source = torch.Generator().manual_seed(int(seed))
    torch.manual_seed(secrets.randbits(62) if args.seed is None else args.seed + 1 + rank)

    model, (data, held_out) = make_model(), made_up_reviews()
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.Adam(params.values(), LEARNING_RATE)
    own = rows_of(data, slice(rank, None, processes))
    rate = min(1, args.batch / len(data["labels"]))
    noise = get_noise_multiplier(
        target_epsilon=args.epsilon, target_delta=DELTA, sample_rate=rate, steps=args.steps
    )
    accountant = PRVAccountant()

    def loss(params: Tensors, review: Tensors) -> Tensor:
        batch_of_one = {name: t[None] for name, t in review.items()}
        value: Tensor = functional_call(model, params, (), batch_of_one).loss
        return value

    clipped_sum = clipped_grad(loss, MAX_NORM, randomness="different", chunk_size=64)
    if args.compile:
        clipped_sum = torch.compile(clipped_sum)

    for _ in trange(args.steps, desc="private steps", disable=rank > 0):
        # Poisson sampling: each review joins by itself, so the batch may have any size, even 0.
        totals = clipped_sum(params, rows_of(own, torch.rand(len(own["labels"])) < rate))
        for name, p in params.items():
            noisy = totals[name] + noise * MAX_NORM * torch.randn(p.shape, generator=noise_source)
            p.grad = noisy / args.batch
        optimizer.step()
        accountant.step(noise_multiplier=noise, sample_rate=rate)

    with torch.no_grad():
        accuracy = model.eval()(**held_out).logits.argmax(1).eq(held_out["labels"]).float().mean()
    if rank == 0:
        epsilon = accountant.get_epsilon(DELTA)
        print(f"accuracy {accuracy:.0%} on unseen reviews, at epsilon {epsilon:.2f}, delta {DELTA}")


def main() -> None:
    args = parse_arguments()
    if "RANK" not in os.environ:
        train(args, rank=0, processes=1)
        return
    dist.init_process_group("gloo")
    try:
        train(args, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
