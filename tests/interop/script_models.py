"""Small models of the kinds that users bring, and one loop that trains them on either engine."""

import importlib

import peft
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

# Each rank of each test would otherwise import these again.
for kind in ("bert", "mixtral", "qwen3"):
    importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")

VOCABULARY = 37
SIZES = dict(vocab_size=VOCABULARY, hidden_size=24, intermediate_size=40, num_hidden_layers=3, num_attention_heads=4,
             max_position_embeddings=16, initializer_range=0.2, bos_token_id=None, eos_token_id=None)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 5, 3, bias=False), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, 7, 3),
                                      nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(7, 4)

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.head(self.features(images)), labels)


class Layer(nn.Module):
    """It passes on a tensor that it did not make, and keeps a loss that it makes after its result."""

    def __init__(self):
        super().__init__()
        self.linear, self.probe = nn.Linear(7, 7), nn.Linear(7, 3)

    def forward(self, values, passed):
        result = self.linear(values).tanh() + passed
        self.penalty = self.probe(result).square().mean()
        return {"values": result, "passed": passed}


class Awkward(nn.Module):
    """It has a tie, a frozen and an unused layer, one that is called twice, and weights that others reach into."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 7)
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.tail = nn.Sequential(*(nn.Linear(7, 7) for _ in range(4)))
        self.others = nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)])
        self.head = nn.Linear(7, VOCABULARY, bias=False)
        self.head.weight, self.scale = self.embed.weight, nn.Parameter(torch.tensor(0.5))
        self.layers[1].requires_grad_(False)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("table", torch.ones(7), persistent=False)

    def forward(self, input_ids, labels):
        self.calls = self.calls + 1
        values = passed = self.embed(input_ids) * self.table
        penalty = 0
        for number in (0, 1, 2, 0):
            values, passed = self.layers[number](values, passed).values()
            penalty = penalty + self.layers[number].penalty
        values = checkpoint_sequential(self.tail, 2, values @ self.others[0].weight, use_reentrant=True)
        values = checkpoint(lambda given: self.others[2](self.others[1](given).sin()), values, use_reentrant=False)
        return nn.functional.cross_entropy((self.scale * self.head(values)).flatten(0, 1), labels.flatten()) + penalty


def pretrained(kind, auto=transformers.AutoModelForCausalLM, **settings):
    return auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | settings))


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


MODELS = {
    "llama": lambda: pretrained("llama", num_key_value_heads=2),
    "qwen3": lambda: checkpointed(
        pretrained("qwen3", num_key_value_heads=2, head_dim=8, tie_word_embeddings=True), False
    ),
    "mixtral": lambda: pretrained("mixtral", num_key_value_heads=2, num_local_experts=4, output_router_logits=True),
    "bert": lambda: pretrained("bert", transformers.AutoModelForMaskedLM),
    "convolutional": Convolutional,
    "lora": lambda: peft.get_peft_model(
        pretrained("llama"), peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    ),
    "reentrant": lambda: checkpointed(pretrained("llama"), True),
    "awkward": Awkward,
}


def new_model(name, seed=0):
    torch.manual_seed(seed)
    return MODELS[name]().train()


def config_of(stage, **keys):
    # Adam would turn the rounding noise in a gradient that should be zero into a full step.
    return {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 1.0,
            "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "eps": 1e-4, "weight_decay": 0.1}},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 2000, "allgather_bucket_size": 2000,
                                  "stage3_prefetch_bucket_size": 2000, "stage3_param_persistence_threshold": 10}} | keys


def optimizer_for(model):
    """The second group is not in the model's order, and has settings of its own."""
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.optim.AdamW([{"params": trained[::2]},
                              {"params": trained[1::2][::-1], "weight_decay": 0, "lr": 1e-3, "betas": (0.8, 0.99)}],
                             lr=3e-3, eps=1e-4, weight_decay=0.1)


def scheduler_for(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def loss_of(model, batch, rank=None):
    """The seed also decides dropout."""
    torch.manual_seed(100 * batch + (dist.get_rank() if rank is None else rank))
    if isinstance(inner := getattr(model, "module", model), Convolutional):
        return model(torch.randn(2, 3, 8, 8).to(inner.head.weight.dtype), torch.randint(4, (2,)))
    tokens = torch.randint(VOCABULARY, (2, 9))
    output = model(input_ids=tokens, labels=tokens)
    return getattr(output, "loss", output)


def train(engine, until):
    """Returns this rank's loss of each micro-batch."""
    losses, accumulation = [], engine.gradient_accumulation_steps()
    for batch in range(engine.global_steps * accumulation, until * accumulation):
        engine.backward(loss := loss_of(engine, batch))
        engine.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def weights_of(engine):
    with engine.gathered() as model:
        return {name: each.clone() for name, each in model.state_dict().items()}
