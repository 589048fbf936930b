"""One of two gloo ranks on loopback, which hold the gradients 1, 3 and 5, 7, 9."""

import json
import os
import sys

import torch
import torch.distributed as dist

import gradvar

port, rank = map(int, sys.argv[1:])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
inputs = torch.tensor([[1.0, 3], [5.0, 7, 9]][rank])[:, None]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
results = {}

with gradvar.torch.Monitor(model, variance=True) as monitor:
    with model.no_sync():
        model(inputs[:1]).mean().backward()
    model(inputs[1:]).mean().backward()
    report = monitor.step()
    weight = report.parameters["module.weight"]
    results["variances"] = [report.snr.count, weight.mean.item(), weight.variance.item()]
    results["norms"] = report.squared_norms.tolist()

    # A fault on one rank alone must stop both, not hang one.
    (model(inputs).mean() + (model.module.weight.sum() if rank else 0)).backward()
    try:
        monitor.step()
    except RuntimeError as error:
        results["refusal"] = str(error)

with gradvar.torch.Monitor(model.module) as monitor:
    model(inputs).mean().backward()
    snr = monitor.step().snr
    results["norms only"] = [snr.count, (snr.signal + snr.noise / snr.count) ** 0.5, snr.noise]

moments = gradvar.torch.all_reduce_moments(gradvar.moments(inputs))
results["moments"] = [moments.count, moments.mean.item(), moments.variance.item()]
print(json.dumps(results))
dist.destroy_process_group()
