"""Trains a watched model on a GPU, and fails if a step that is not sampled makes the host wait."""

import sys

import shardscope
import torch

model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Tanh(), torch.nn.Linear(512, 512)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
with shardscope.watch(model, optimizer, run=sys.argv[1]) as watcher:
    for step in range(1, 51):
        torch.cuda.set_sync_debug_mode("error" if 10 < step < 50 else "default")
        loss = model(torch.randn(64, 512, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        watcher.log(loss=loss)

# A wait inside a hook raises there, and the watcher turns that into a warning in the run's log.
report = shardscope._session.call("run_report", {"run": sys.argv[1]})
assert [line for line in report["log"] if line["severity"] != "note"] == []
assert report["status"]["step"] == 50 and report["ranks"][0]["forward"] > 0
expected = torch.nn.utils.get_total_norm(model[0].parameters()).item()
assert abs(shardscope.layers(sys.argv[1]).layers[0].weight_norm / expected - 1) < 1e-5
