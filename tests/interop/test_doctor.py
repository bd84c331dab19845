"""`doctor` and the statistics on checkpoints of a transformer that PyTorch really trained."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

CORPUS = Path(__file__).resolve().parents[2] / "resources/examples/corpus.txt"
WIDTH = 32
LENGTH = 32


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(2 * LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0, batch_first=True, norm_first=True) for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, 256)
        self.register_buffer("causal_mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight[:LENGTH]
        for layer in self.layers:
            x = layer(x, self.causal_mask, is_causal=True)
        return self.head(x)


def train(folder, betas, spike_at=None):
    torch.manual_seed(0)
    text = torch.tensor(list(CORPUS.read_bytes()))
    model = Model()
    optimizer = torch.optim.AdamW(model.named_parameters(), lr=3e-3, betas=betas)
    for step in range(1, 201):
        batch = text[torch.randint(len(text) - LENGTH - 1, (4, 1)) + torch.arange(LENGTH + 1)]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        if step == spike_at:
            for parameter in model.layers[2].parameters():
                parameter.grad *= 1000
        optimizer.step()
        if step == 1 or step % 50 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, folder / f"step{step}.pt")
    return model, optimizer


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95)])
def test_healthy_training_raises_no_alarm(shardscope, tmp_path, betas):
    model, optimizer = train(tmp_path, betas)
    reply = json.loads(shardscope("doctor", tmp_path, "--json").stdout)
    assert reply["last_healthy_step"] == 200
    for checkpoint in reply["checkpoints"][2:]:
        alarms = {(f["code"], f["tensors"][0]) for f in checkpoint["findings"] if f["severity"] != "note"}
        assert alarms == {("rows_without_gradient", "tokens.weight"), ("rows_without_gradient", "positions.weight")}

    figures = json.loads(shardscope("inspect", tmp_path / "step200.pt", "--stats", "--role", "update", "--json").stdout)
    summaries = {entry["tensor"]: entry["summary"] for entry in figures["tensors"]}
    for name, parameter in model.named_parameters():
        state = optimizer.state[parameter]
        update = (state["exp_avg"] / (state["exp_avg_sq"].sqrt() + 1e-8)).double()
        expected = {"min": update.min(), "max": update.max(), "norm": update.norm(), "zeros": (update == 0).sum()}
        assert {key: summaries[name][key] for key in expected} == pytest.approx(
            {k: v.item() for k, v in expected.items()}
        )


def test_a_gradient_spike_is_traced_to_its_layer(shardscope, tmp_path):
    train(tmp_path, (0.9, 0.999), spike_at=130)
    reply = json.loads(shardscope("doctor", tmp_path, "--json").stdout)
    sudden = [c["step"] for c in reply["checkpoints"] if any(f["code"] == "sudden_change" for f in c["findings"])]
    assert sudden == [150]
    assert reply["intervals"][2]["layers"][0]["layer"] == "layers.2"
