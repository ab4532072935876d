"""Run by each of two processes: saves one model as distributed checkpoints, cut along different axes."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
mesh, state = init_device_mesh("cpu", (2,)), torch.load(folder / "state.pt")
model = {
    name: distribute_tensor(
        tensor, mesh, [Shard(number % tensor.ndim) if tensor.ndim and number % 5 else Replicate()]
    )
    for number, (name, tensor) in enumerate(state.items())
}
dcp.save(model, checkpoint_id=folder / "plain")
dcp.save({"model": model}, checkpoint_id=folder / "checkpoint-3" / "pytorch_model_fsdp_0")
rest = {"optimizer": {"exp_avg": model["lm_head.weight"], "lr": 0.1}, "turned": state["lm_head.weight"].T}
dcp.save({"model": model, **rest}, storage_writer=dcp.FileSystemWriter(folder / "nested", thread_count=2))
dcp.save(model, checkpoint_id=folder / "alone", use_collectives=False)
dcp.save(
    model, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "safetensors"), save_distributed=True)
)
dist.destroy_process_group()
