"""One rank of `shardscope train`, for a model that transformers builds. The loop that calls this is in C++."""

import functools
import json
import os
import sys
from typing import Any

import torch
import transformers

from .._errors import InputError
from ._gathering import Gathering
from ._library import native
from ._parts import Parts
from ._saved_state import model_files
from ._tokenizer import IGNORED, encode_example

# These keys of a config say how it was saved or is used, and not what the model computes.
INCIDENTAL = ("transformers_version", "dtype", "architectures", "use_cache", "_name_or_path")


def _require_same_model(config: Any, checkpoint: str) -> None:
    """Shapes do not prove it: heads, activations and rotations have none of their own."""
    if not os.path.isfile(os.path.join(checkpoint, "config.json")):
        return
    saved = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False).to_dict()
    for key, value in config.to_dict().items():
        if key not in INCIDENTAL and "drop" not in key and saved.get(key, value) != value:
            raise InputError(f"resume: {checkpoint} is of another model: its {key} is {saved[key]}, not {value}")


def _load(source: str, overrides: dict[str, Any], precision: str) -> Any:
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, trust_remote_code=False, **overrides
        )
    except (OSError, ValueError) as error:
        raise InputError(f"model: {error}") from error
    if unknown := set(unused) & set(overrides):
        raise InputError(f"model.{min(unknown)}: the model's config has no such key")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        source, config=config, dtype=torch.float32 if precision == "fp32" else "auto", output_loading_info=True,
        trust_remote_code=False)
    if missing := sorted(info["missing_keys"]):
        raise InputError(f"model: {source} lacks {', '.join(missing[:4])}, which would start from random values")
    return model


class Pretrained:
    def __init__(self, asked: str) -> None:
        settings = json.loads(asked)
        self._source = source = settings["source"]
        self._model = model = _load(source, settings["overrides"], settings["precision"])
        if settings["resume"]:
            _require_same_model(model.config, settings["resume"])
        self.folder = (
            source if os.path.isdir(source) else os.path.dirname(transformers.utils.cached_file(source, "config.json"))
        )
        self.vocabulary = model.get_input_embeddings().num_embeddings
        self.config = model_files(model)["config.json"]
        self._require_causal()
        if settings["checkpointing"]:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self.parts = Parts(model.train())
        self.parts.place_buffers(settings["device"], settings["precision"])
        # A model from the Hub brings its tokenizer along only once that is loaded, and checkpoints need its files.
        if not os.path.isdir(source):
            _ = self._tokenizer

    def _require_causal(self) -> None:
        """An encoder such as BERT loads as a causal model too, and would then see the very tokens that it predicts."""
        config = self._model.config
        if getattr(config, "is_causal", True) is False or (
                type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)):
            raise InputError(f"model: {self._source} is no causal language model")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)

    def attach(self, engine: Any) -> None:
        self._gathering = Gathering(self.parts, engine)

    def set_training(self, training: bool) -> None:
        self._model.train(training)

    def loss(self, tokens: Any, labels: Any, learnt: int) -> Any:
        output = self._model(input_ids=tokens[:, :-1], use_cache=False)
        loss = torch.nn.functional.cross_entropy(output.logits.float().flatten(0, 1), labels[:, 1:].flatten(),
                                                 ignore_index=IGNORED, reduction="sum") / learnt
        if self._model.training and isinstance(balance := output.get("aux_loss"), torch.Tensor):
            # As with the built-in experts, the balancing loss has a gradient and is not part of the reported loss.
            loss = loss + self._model.config.get_text_config().router_aux_loss_coef * (balance - balance.detach())
        return loss

    def sample(self, prompt: Any, length: int) -> str | None:
        positions = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        if (length := min(length, positions - prompt.shape[1])) < 1 or not native.has_tokenizer(self.folder):
            return None
        # No rank may stop before another, so the end of the text is looked for afterwards.
        written = self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=length,
            do_sample=False,
            use_cache=True,
            eos_token_id=self.vocabulary,
            pad_token_id=0,
            max_length=None,
        )
        tokens, ends = written[0, prompt.shape[1]:].tolist(), self._model.generation_config.eos_token_id
        ends = {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        tokens = tokens[:next((at for at, token in enumerate(tokens) if token in ends), None)]
        asked, answer = (
            " ".join(self._tokenizer.decode(each, skip_special_tokens=True).split()) for each in (prompt[0], tokens)
        )
        return f"sample: {asked if len(asked) <= 80 else '... ' + asked[-80:].split(' ', 1)[-1]} >>> {answer}"

    def _checked(self, tokens: list[int]) -> list[int]:
        if max(tokens, default=0) >= self.vocabulary:
            raise InputError(f"the tokenizer gives the token {max(tokens)}, and the model has only {self.vocabulary}")
        return tokens

    def encode_text(self, text: str, first: bool) -> list[int]:
        return self._checked(self._tokenizer(text, add_special_tokens=first, verbose=False)["input_ids"])

    def encode_example(self, example: str) -> tuple[list[int], list[int]]:
        tokens, labels = encode_example(self._tokenizer, json.loads(example))
        return self._checked(tokens), labels


def main() -> None:
    transformers.logging.disable_progress_bar()
    native.fine_tune(sys.argv[2], Pretrained)
    # The engine is gone, and the model's hooks still point to it.
    sys.stdout.flush()
    os._exit(0)
