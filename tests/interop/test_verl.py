"""verl's checkpoint manager saves each rank's files, and resumes from what Shardscope makes of them."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
import verl_oracle
from safetensors.torch import load_file
from verl_oracle import Job, launch, require_equal

TIED = {"tie_word_embeddings": True}
# Each job has its settings and its model's. A hybrid FSDP1 job comes first, so that its process groups are the first.
ON_FOUR_RANKS = {
    "hybrid fsdp1": ({"strategy": "fsdp", "fsdp_size": 2}, {}),
    "hybrid fsdp2": ({"fsdp_size": 2}, {}),
    "fsdp2 with tp": ({"tp": 2}, {}),
}
ON_THREE_RANKS = {
    "fsdp2": ({}, TIED),
    "fsdp1": ({"strategy": "fsdp"}, TIED),
    "sharded tensors": ({"strategy": "fsdp", "mesh": False}, {}),
    "original parameters": ({"strategy": "fsdp", "use_orig_params": True}, {}),
    "wrapped by size": ({"strategy": "fsdp", "wrap_policy": {"min_num_params": 120}}, {}),
    "fsdp1 lora": ({"strategy": "fsdp", "lora": True}, {}),
    "fsdp2 lora": ({"lora": True}, {}),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    jobs = {}
    for ranks, cases in ((4, ON_FOUR_RANKS), (3, ON_THREE_RANKS)):
        for name, (settings, config) in cases.items():
            jobs[name] = Job(tmp_path_factory.mktemp("verl"), **settings)
            verl_oracle.write_config(jobs[name].case, **config)
        launch(ranks, *(jobs[name] for name in cases))
    return jobs


def merged_values(shardscope, source, file, *options):
    shardscope("merge", source, file, "--optimizer", "--drop-tied", "--force", *options)
    return load_file(file)


def reshaped(shardscope, job, folder, *options, source=None):
    shardscope("reshape", source or job.saved, folder, *options)
    return replace(job, folder=folder)


def copy_of(job, tmp_path):
    return shutil.copytree(job.saved, tmp_path / "global_step_3/actor")


@pytest.mark.parametrize("name", ON_FOUR_RANKS | ON_THREE_RANKS)
def test_a_merge_has_the_weights_and_moments_of_the_live_run(shardscope, jobs, tmp_path, name):
    job = jobs[name]
    require_equal(merged_values(shardscope, job.saved, tmp_path / "all.safetensors"), job.case / "expected.safetensors")
    report = json.loads(shardscope("verify", job.saved, "--deep", "--json").stdout)
    assert (report["format"], report["step"], report["findings"]) == ("verl", 3, [])


def test_verl_resumes_on_fewer_ranks(shardscope, jobs, tmp_path):
    launch(2, *(reshaped(shardscope, job, tmp_path / name, "--dp", 2 // job.tp) for name, job in jobs.items()))


def test_verl_resumes_on_more_ranks(shardscope, jobs, tmp_path):
    names = [*ON_FOUR_RANKS, "original parameters"]
    launch(6, *(reshaped(shardscope, jobs[name], tmp_path / name, "--dp", 6 // jobs[name].tp) for name in names))


def test_verl_resumes_on_one_rank_and_on_several_again(shardscope, jobs, tmp_path):
    alone = [reshaped(shardscope, jobs[name], tmp_path / name, "--dp", 1) for name in ("fsdp1", "fsdp2")]
    launch(1, *alone)
    launch(2, *(reshaped(shardscope, job, job.folder.with_suffix(".two"), "--dp", 2, source=job.folder)
                for job in (replace(each, random_states=1) for each in alone)))


@pytest.mark.parametrize("name", ["fsdp1", "hybrid fsdp2"])
def test_a_merged_folder_is_the_model_that_verl_merges(shardscope, jobs, tmp_path, name):
    job = jobs[name]
    shardscope("merge", job.saved, tmp_path / "model")
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(loading.values())
    expected = load_file(job.case / "expected.safetensors")
    assert all(torch.equal(parameter, expected[key]) for key, parameter in model.named_parameters())
    shardscope("merge", job.saved, tmp_path / "bf16.safetensors", "--dtype", "bf16")
    ours, theirs = load_file(tmp_path / "bf16.safetensors"), verl_oracle.merged_by_verl(job.saved)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def test_a_reshape_carries_the_other_files_and_replaces_an_older_size(shardscope, jobs, tmp_path):
    source = jobs["fsdp2 lora"].saved
    shardscope("reshape", source, tmp_path / "out", "--dp", 5)
    shardscope("reshape", source, tmp_path / "out", "--dp", 2, "--force")
    files = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*.*")}
    assert files == {"fsdp_config.json", "lora_train_meta.json", "huggingface/config.json"} | {
        f"{kind}_world_size_2_rank_{rank}.pt" for kind in ("model", "optim", "extra_state") for rank in (0, 1)}
    assert json.loads((tmp_path / "out/fsdp_config.json").read_text()) == {"FSDP_version": 2, "world_size": 2}
    shardscope("diff", source, tmp_path / "out")


def test_flat_state_is_not_guessed_without_the_record_of_the_wrapping(shardscope, jobs, tmp_path):
    source = copy_of(jobs["fsdp1"], tmp_path)
    for file in source.glob("model_*"):
        torch.save(dict(torch.load(file, weights_only=False)), file)
    assert "_metadata" in shardscope("reshape", source, tmp_path / "out", "--dp", 2, status=2).stderr
    shardscope("merge", source, tmp_path / "model")
    assert "load_contents=[model,extra]" in shardscope("reshape", source, tmp_path / "out", "--allow-loss").stdout


def run_folder(jobs, folder):
    """verl's trainer saves its roles, then the data loader's state, and then the number of the step."""
    step = folder / "global_step_3"
    shutil.copytree(jobs["fsdp2"].saved, step / "actor")
    shutil.copytree(jobs["fsdp1"].saved, step / "critic")
    torch.save({"_num_yielded": 3}, step / "data.pt")
    (folder / "latest_checkpointed_iteration.txt").write_text("3")
    return folder


@pytest.mark.parametrize("named", ["", "global_step_3"], ids=["the run", "one step"])
def test_a_step_is_reshaped_with_all_its_roles(shardscope, jobs, tmp_path, named):
    run, output = run_folder(jobs, tmp_path / "run"), tmp_path / "new"
    shardscope("reshape", run / named, output / named, "--dp", 2)
    step = output / "global_step_3"
    assert {path.name for path in step.iterdir()} == {"actor", "critic", "data.pt"}
    assert (step / "data.pt").read_bytes() == (run / "global_step_3/data.pt").read_bytes()
    assert (step / "critic/huggingface/config.json").exists()
    if not named:
        assert (output / "latest_checkpointed_iteration.txt").read_text() == "3"
    launch(2, replace(jobs["fsdp2"], folder=step / "actor"), replace(jobs["fsdp1"], folder=step / "critic"))
    shardscope("diff", run, step)


def test_a_merge_of_a_step_takes_the_actor_only_if_it_is_alone(shardscope, jobs, tmp_path):
    run = run_folder(jobs, tmp_path / "run")
    assert "critic" in shardscope("merge", run, tmp_path / "model", status=2).stderr
    shutil.rmtree(run / "global_step_3/critic")
    shardscope("merge", run, tmp_path / "model")
    shardscope("diff", tmp_path / "model", jobs["fsdp2"].saved, "--weights-only")


def test_latest_passes_over_a_step_whose_critic_is_half_saved(shardscope, jobs, tmp_path):
    run = run_folder(jobs, tmp_path / "run")
    shutil.copytree(run / "global_step_3", run / "global_step_4")
    (run / "global_step_4/critic/optim_world_size_3_rank_1.pt").unlink()
    assert shardscope("latest", run).stdout.strip() == str(run / "global_step_3")
    assert "critic" in shardscope("verify", run / "global_step_4", status=1).stdout
