"""Runs a script under accelerate's FSDP2, which it would replace with DDP on the CPU. Prints what each rank held."""

import runpy
import sys

import accelerate
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType

import torch_gguf as tg

construct, prepare = AcceleratorState.__init__, accelerate.Accelerator.prepare


def construct_with_fsdp(state, *args, fsdp_plugin=None, **options):
    construct(state, *args, fsdp_plugin=fsdp_plugin, **options)
    if fsdp_plugin is not None:
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
        fsdp_plugin.set_mixed_precision(state.mixed_precision)


def prepare_and_report(accelerator, *args, **options):
    prepared = prepare(accelerator, *args, **options)
    for model in (each for each in args if isinstance(each, torch.nn.Module)):
        shards = [weight.to_local() for weight in model.parameters()]
        print("packed bytes:", sum(shard.nbytes for shard in shards if isinstance(shard, tg.GGUFTensor)), flush=True)
    return prepared


if __name__ == "__main__":
    AcceleratorState.__init__, accelerate.Accelerator.prepare = construct_with_fsdp, prepare_and_report
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
