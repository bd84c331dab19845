"""`train` fine-tunes a model of transformers, which also judges its losses and loads its result."""

import json
import sys

import pytest
import tokenizers
import torch
import transformers
from script_models import pretrained

# Like Qwen3's, this template shows the last reply otherwise than the earlier ones.
TEMPLATE = """{% for each in messages %}<s>{{ each.role }}
{% if loop.last and each.role == 'assistant' %}(well){% endif %}{{ each.content }}</s>
{% endfor %}{% if add_generation_prompt %}<s>assistant
{% endif %}"""
WORDS = "one two three four five six seven eight nine ten".split()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model é")
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator([" ".join(WORDS)], 270, 1, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    pretrained("gemma2", vocab_size=len(tokenizer), num_key_value_heads=2, head_dim=8, max_position_embeddings=200,
               eos_token_id=1).save_pretrained(folder)
    return folder


@pytest.fixture
def train(shardscope, model, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDSCOPE_TORCH_PYTHON", sys.executable)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(name, data, *flags, status=0, **keys):
        config = {"model": str(model), "data": {"train": data, "validation": data, "sample_tokens": 4}, "steps": 3,
                  "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4}}, "gradient_clipping": 0,
                  "train_batch_size": 8, "train_micro_batch_size_per_gpu": 2} | keys
        (tmp_path / "config.json").write_text(json.dumps(config))
        return shardscope(
            "train", tmp_path / "config.json", "--out", tmp_path / name, "--ranks", 2, *flags, status=status
        )

    return run


def events_of(run, kind):
    events = (json.loads(line) for file in sorted(run.glob("attempts/*/rank-0.jsonl")) for line in file.open())
    return [event for event in events if event["type"] == kind]


def example(number):
    """Returns a line of data, and its text in pieces that are read and learnt in turn."""
    asked, reply = WORDS[number], " ".join(WORDS[:number + 1])
    question = [{"role": "user", "content": asked}]
    start = f"<s>user\n{asked}</s>\n<s>assistant\n"
    return [
        ({"text": reply}, ["", reply + "</s>"]),
        ({"prompt": f"{asked}:", "completion": reply}, [f"{asked}:", reply + "</s>"]),
        (
            {"prompt": question, "completion": [{"role": "assistant", "content": reply}]},
            [start, f"(well){reply}</s>", "\n"],
        ),
        (
            {"messages": 2 * [*question, {"role": "Assistant", "content": reply}]},
            [start, reply + "</s>", "\n" + start, f"(well){reply}</s>", "\n"],
        ),
    ][number % 4]


def test_examples_are_learnt_as_transformers_learns_them(train, shardscope, model, tmp_path):
    lines, pieces = zip(*map(example, range(8)), strict=True)
    (tmp_path / "chat.JSONL").write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))).encode())
    keys = dict(zero_optimization={"stage": 3, "stage3_param_persistence_threshold": 0}, activation_checkpointing=True)
    train("run", "chat.JSONL", "--until", 1, **keys)
    train("run", "chat.JSONL", "--resume", **keys)

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens, labels = torch.zeros(8, 200, dtype=torch.long), torch.full((8, 200), -100)
    for row, texts in enumerate(pieces):
        ids = [(token, token if at % 2 else -100) for at, text in enumerate(texts) for token in tokenizer.encode(text)]
        tokens[row, :len(ids)], labels[row, :len(ids)] = torch.tensor(ids).T
    judge = transformers.AutoModelForCausalLM.from_pretrained(model)
    optimizer, losses = torch.optim.AdamW(judge.parameters(), 0.01, eps=1e-4, weight_decay=0), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := judge(input_ids=tokens, labels=labels).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert [event["loss"] for event in events_of(tmp_path / "run", "step")] == pytest.approx(losses, abs=1e-5)
    first = events_of(tmp_path / "run", "validation")[0]
    assert (first["step"], first["loss"]) == (0, pytest.approx(losses[0], abs=1e-5))
    assert any(event["message"].startswith("sample: two:") for event in events_of(tmp_path / "run", "log"))

    tuned, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "run/model-3", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(tuned.state_dict(), judge.state_dict(), atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model-3").chat_template == TEMPLATE
    assert "finished" in shardscope("status", tmp_path / "run").stdout


def test_a_text_is_read_with_the_models_tokenizer(train, model, tmp_path):
    text = "".join(f"{word} {number} é\n\n  {word}\n" for number in range(3000) for word in WORDS)
    (tmp_path / "book.txt").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    train("run", "book.txt", "--set", "data.sequence_length=16")
    ids = torch.frombuffer(bytearray((tmp_path / "run/attempts/train-tokens.bin").read_bytes()), dtype=torch.int32)
    assert ids.tolist() == transformers.AutoTokenizer.from_pretrained(model).encode(text)
    first, last = (event["loss"] for event in events_of(tmp_path / "run", "validation"))
    assert last < first and events_of(tmp_path / "run", "step")[0]["tokens"] == 8 * 16


@pytest.mark.parametrize("line, cause", [
    ('{"text": "a"', "its JSON"), ('{"question": "a"}', 'with "messages"'), ('{"text": 3}', "must be a text"),
    ('{"messages": [{"role": "gpt", "content": "a"}]}', 'needs a "role"'),
    ('{"messages": [{"role": "user", "content": "a"}]}', "no message of the assistant")])
def test_a_bad_line_is_named_before_the_launch(train, tmp_path, line, cause):
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n\n' + line)
    error = train("run", "bad.jsonl", status=2).stderr
    assert "bad.jsonl, line 3: " in error and cause in error and not (tmp_path / "run").exists()


def test_a_bad_line_far_into_the_file_ends_the_run_before_its_first_step(train, tmp_path):
    (tmp_path / "bad.jsonl").write_text(f'{{"text": "a", "more": "{"x" * 2**20}"}}\n' * 3 + '{"text": null}\n')
    assert "bad.jsonl, line 4: " in train("run", "bad.jsonl", status=1).stderr
    assert not events_of(tmp_path / "run", "step")
