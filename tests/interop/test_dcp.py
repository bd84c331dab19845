"""The real torchtitan and PyTorch save DCP checkpoints of each kind, and load what `reshape` makes of them."""

import json
import shutil
from dataclasses import replace

import dcp_oracle
import pytest
import torch
import torch.distributed.checkpoint as dcp
from dcp_oracle import Job
from safetensors.torch import load_file
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def check_merge(shardscope, tmp_path):
    def check(job, source, *options):
        shardscope("merge", source, tmp_path / "merged.safetensors", "--force", *options)
        torch.testing.assert_close(load_file(tmp_path / "merged.safetensors"),
                                   torch.load(job.case / "expected.pt")["tensors"], rtol=0, atol=0)

    return check


def keys_of(folder):
    return dcp.FileSystemReader(folder).read_metadata().planner_data


@pytest.mark.parametrize(("mesh", "flavour", "target", "excluded"), [
    ({"tp": 2, "ema": True}, "cut along two axes", {"tp": 1}, []),
    ({"replicate": 2}, "flattened optimizer state", {"replicate": 1, "shard": 3}, ["dataloader"]),
    ({"pp": 2, "shard": 1, "layers": 4}, "torchtitan", {"pp": 1}, []),
], ids=["fsdp+tp", "hsdp", "pipeline"])
def test_torchtitan_resumes_a_reshape(shardscope, check_merge, tmp_path, mesh, flavour, target, excluded):
    job = Job(tmp_path, **mesh)
    checkpoint = dcp_oracle.save_with_titan(job)
    reply = json.loads(shardscope("inspect", checkpoint.parent, "--json").stdout)
    assert reply["step"] == dcp_oracle.SAVED_STEP and flavour in reply["flavour"]
    names = [tensor["name"] for tensor in reply["tensors"] if tensor["name"].startswith("layers.")]
    assert names == list(dcp_oracle.Stage(replace(job, pp=1), 0).state_dict())
    check_merge(job, checkpoint, "--optimizer")

    job, out = replace(job, **target), tmp_path / "new" / checkpoint.name
    assert "exclude_from_loading" in shardscope("reshape", checkpoint, out, "--dp", job.ranks).stdout
    shardscope("diff", checkpoint, out)
    assert keys_of(out) == keys_of(checkpoint) | {"shardscope": ("shardscope",)}
    dcp_oracle.resume_with_titan(job, out.parent, excluded)


def test_ranks_that_save_without_collectives_keep_their_own_values(shardscope, check_merge, tmp_path):
    job = Job(tmp_path, replicate=2)
    dcp_oracle.run_without_collectives(job, tmp_path / "saved", own_seeds=2)
    assert "own value of" in shardscope("verify", tmp_path / "saved", "--deep").stdout
    check_merge(job, tmp_path / "saved", "--optimizer")
    shardscope("reshape", tmp_path / "saved", tmp_path / "between")
    shardscope("reshape", tmp_path / "between", tmp_path / "out", "--dp", 3)
    dcp_oracle.run_without_collectives(Job(tmp_path, shard=3), tmp_path / "out", resumes=True, own_seeds=2)
    (tmp_path / "saved/__3.metadata").unlink()
    assert "__3.metadata is missing" in shardscope("verify", tmp_path / "saved", status=1).stdout


def test_ranks_without_collectives_must_be_of_one_save(shardscope, tmp_path):
    def save(folder, rank, weight, step):
        state = {"model": {"w": torch.full([4], weight)},
                 "optimizer": {"state": {"w": {"step": torch.tensor(step)}}, "param_groups": [{"params": ["w"]}]}}
        writer = dcp.FileSystemWriter(tmp_path / folder)
        set_up = writer.set_up_storage_writer
        writer.set_up_storage_writer = lambda *args, **kwargs: set_up(*args, **kwargs | {"rank": rank})
        dcp.save(state, storage_writer=writer, use_collectives=False)

    for folder, second in {"equal": (1.0, 2.0), "weights": (3.0, 2.0), "steps": (1.0, 5.0)}.items():
        save(folder, 0, 1.0, 2.0)
        save(folder, 1, *second)
    shardscope("reshape", tmp_path / "equal", tmp_path / "out")
    assert "model.w" in keys_of(tmp_path / "out")
    assert "should be equal" in shardscope("merge", tmp_path / "weights", tmp_path / "a.pt", status=1).stderr
    assert "different steps" in shardscope("verify", tmp_path / "steps", status=1).stdout


def test_several_optimizers_and_numbered_state_keep_their_keys(shardscope, tmp_path):
    def state_of(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
        rates = [{"params": [p], "lr": torch.rand(())} for p in model[0].parameters()]
        flat, nested, numbered = (torch.optim.Adam(p) for p in (rates, model[1].parameters(), model[2].parameters()))
        model(torch.randn(3)).sum().backward()
        for optimizer in (flat, nested, numbered):
            optimizer.step()
        options = dcp.state_dict.StateDictOptions(flatten_optimizer_state_dict=True)
        return {"model": model.state_dict(), "numbered": numbered.state_dict(),
                "flat": dcp.state_dict.get_optimizer_state_dict(model, flat, options=options),
                "nested": dcp.state_dict.get_optimizer_state_dict(model, nested)}

    dcp.save(state_of(0), checkpoint_id=tmp_path / "saved")
    shardscope("reshape", tmp_path / "saved", tmp_path / "out", "--dp", 2)
    loaded = state_of(1)
    dcp.load(loaded, checkpoint_id=tmp_path / "out")
    assert str(loaded) == str(state_of(0))


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("pieces"), tp=2)
    files = {name: 1 + int(name.split(".")[1]) for name in dcp_oracle.Stage(job, 0).state_dict()}
    dcp_oracle.save_as_safetensors(job, {"pieces": {"save_distributed": True, "fqn_to_index_mapping": files},
                                         "run/step-1": {"save_distributed": True, "enable_consolidation": True}})
    return job


def test_safetensors_pieces_are_joined_and_cut_anew(shardscope, check_merge, pieces, tmp_path):
    for source in ("pieces", "run", "run/step-1/sharded"):
        check_merge(pieces, pieces.case / source)
    assert shardscope("latest", pieces.case / "run").stdout.strip() == str(pieces.case / "run/step-1")
    shutil.copytree(pieces.case / "pieces", tmp_path / "out")
    shardscope("reshape", pieces.case / "pieces", tmp_path / "out", "--dp", 3, "--force")
    assert len(list((tmp_path / "out").iterdir())) == 3
    dcp_oracle.load_safetensors(replace(pieces, tp=1), tmp_path / "out")


@pytest.mark.parametrize("lost", ["shard-00004-model-00002*", "shard-00002-*", "*-model-00002-*"])
def test_missing_pieces_are_found(shardscope, pieces, tmp_path, lost):
    for file in shutil.copytree(pieces.case / "pieces", tmp_path / "cut").glob(lost):
        file.unlink()
    assert "is missing" in shardscope("merge", tmp_path / "cut", tmp_path / "out.pt", status=1).stderr


def test_the_config_shows_that_the_last_rank_is_gone(shardscope, tmp_path):
    import transformers

    config = transformers.LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
                                      num_attention_heads=2)
    config.save_pretrained(tmp_path / "model")
    torch.save(transformers.LlamaForCausalLM(config).state_dict(), tmp_path / "full.pt")
    shardscope("reshape", tmp_path / "full.pt", tmp_path / "out", "--format", "dcp-safetensors", "--dp", 2)
    assert "more ranks" not in shardscope("verify", tmp_path / "out", "--model", tmp_path / "model").stdout
    next((tmp_path / "out").glob("shard-00002-*")).unlink()
    assert "more ranks" in shardscope("verify", tmp_path / "out").stdout
    assert "no piece holds" in shardscope("verify", tmp_path / "out", "--model", tmp_path / "model", status=1).stdout


def test_without_save_distributed_only_one_rank_may_write(shardscope, check_merge, tmp_path):
    job = Job(tmp_path, shard=None)
    dcp_oracle.save_as_safetensors(job, {"alone": {}})
    check_merge(job, tmp_path / "alone")
    dcp_oracle.save_as_safetensors(Job(tmp_path), {"overwritten": {}})
    assert "overwrote" in shardscope("merge", tmp_path / "overwritten", tmp_path / "out.pt", status=1).stderr
