"""What each of two processes does under torchrun, for test_devices.py. It saves what it found as a file per rank."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

from helpers.families import output
from helpers.models import exact, random_ids
from helpers.tuning import is_packed, tuned

BATCH = random_ids(4, 10)


def train(model, ids, steps=3):
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.3)
    losses = []
    for _ in range(steps):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def packed_bytes(model):
    weights = [getattr(weight, "_local_tensor", weight) for weight in model.parameters()]
    return sum(weight.blocks.nbytes for weight in weights if is_packed(weight))


def data_parallel(path):
    model = torch.nn.parallel.DistributedDataParallel(tuned(exact(path)))
    return train(model, BATCH.chunk(2)[dist.get_rank()])


def inside_another_module(path):
    """DDP then broadcasts the packed weights too."""
    wrapped = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(tuned(exact(path))))
    weight = wrapped.module[0].get_output_embeddings().weight.clone()
    weight.blocks *= 1 - dist.get_rank()
    dist.broadcast(weight, 0)
    return wrapped(BATCH).logits.detach(), weight


def fully_sharded(path):
    model = tuned(exact(path))
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    return train(model, BATCH.chunk(2)[dist.get_rank()]), packed_bytes(model)


def tensor_parallel(path):
    try:
        model = exact(path, distributed_config=DistributedConfig(tp_size=2))
    except ValueError as error:
        return str(error)
    answer = model.generate(BATCH, max_new_tokens=3)
    return output(model, BATCH), model(BATCH).logits.detach(), answer, packed_bytes(model)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, *jobs = sys.argv[1:]
    results = {job: globals()[job.split(":")[0]](Path(folder, job.split(":")[1] + ".gguf")) for job in jobs}
    torch.save(results, Path(folder, f"rank{dist.get_rank()}.pt"))
    dist.destroy_process_group()
