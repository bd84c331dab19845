"""Turns an example into tokens with the model's own tokenizer, and marks those that are learnt."""

import os
from collections.abc import Iterator
from typing import Any

from .._errors import InputError
from .._session import Json

IGNORED = -100


def _replies_in(text: str, example: Json, tokenizer: Any) -> Iterator[tuple[int, int]]:
    """A reply runs from where the model would begin to write, up to the end of its turn."""
    messages = example["messages"]
    for number, message in enumerate(messages):
        if message["role"] != "assistant" or number < example["first_learnt"]:
            continue
        asked = _rendered(tokenizer, example, messages[:number], add_generation_prompt=True)
        answered = _rendered(tokenizer, example, messages[:number + 1])
        begin = len(os.path.commonprefix([asked, answered]))
        if text.startswith(answered):
            yield begin, len(answered.rstrip("\n"))
            continue
        # Some templates show a turn otherwise once it is no longer the last, as when they drop its reasoning. Another
        # reply in its place shows where it lies.
        other = _rendered(
            tokenizer, example, [*messages[:number], {"role": "assistant", "content": "\0"}, *messages[number + 1 :]]
        )
        if other.count("\0") != 1:
            raise InputError(f"the chat template does not show where message {number + 1} lies")
        before, _, after = other.partition("\0")
        ending = _rendered(tokenizer, example, [*messages[:number], {"role": "assistant", "content": "\0"}]).partition(
            "\0"
        )[2]
        end_of_turn = os.path.commonprefix([ending, after]).rstrip("\n")
        if not text.startswith(before) or not text.endswith(after):
            raise InputError(f"the chat template does not show where message {number + 1} lies")
        yield len(before), len(text) - len(after) + len(end_of_turn)


def _rendered(tokenizer: Any, example: Json, messages: list[Json], **options: Any) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            "it is a conversation, and the model's tokenizer has no chat template. Use an instruction-tuned "
            'model, or lines with "prompt" and "completion"'
        )
    try:
        return str(tokenizer.apply_chat_template(messages, tools=example.get("tools"), tokenize=False, **options))
    except Exception as error:
        raise InputError(f"the model's chat template refuses it: {error}") from error


def encode_example(tokenizer: Any, example: Json) -> tuple[list[int], list[int]]:
    """Returns the tokens, and the same with IGNORED for those that are only read."""
    if is_chat := bool(example["messages"]):
        text = _rendered(tokenizer, example, example["messages"])
        learnt = list(_replies_in(text, example, tokenizer))
    else:
        text = example["prompt"] + example["text"]
        learnt = [(len(example["prompt"]), len(text))]
    encoded = tokenizer(text, add_special_tokens=not is_chat, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in encoded:
        raise InputError("the model's tokenizer cannot say where its tokens lie; it needs a tokenizer.json")
    tokens = list(encoded["input_ids"])
    # A token of white space may be given an empty range, at its end.
    labels = [token if any(begin < last and first < end + (first == last) for begin, end in learnt) else IGNORED
              for token, (first, last) in zip(tokens, encoded["offset_mapping"], strict=True)]
    # A template ends its turns by itself. Otherwise the model has to learn where to stop.
    if not is_chat and (end := tokenizer.eos_token_id) is not None:
        ended = tokens[-1:] == [end]
        tokens, labels = tokens[:len(tokens) - ended] + [end], labels[:len(labels) - ended] + [end]
    return tokens, labels
