"""The outside reference: transformers' Mixtral and PyTorch's optimizers, in float64."""

import ctypes

import numpy as np
import torch
import torch.nn.functional as F
from support import BUILD, ODD_MODEL
from transformers import MixtralConfig, MixtralForCausalLM


def save_model(folder="start", dtype=torch.float32, save=None, **changes):
    """Weights large enough, and gains uneven enough, that no part of the model is negligible."""
    keys = {**ODD_MODEL, "initializer_range": 0.15, **changes}
    del keys["model_type"]
    torch.manual_seed(0)
    model = MixtralForCausalLM(MixtralConfig(**keys))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5)
        # A padding row of zeros would tie every expert, and PyTorch breaks ties as it pleases.
        model.model.embed_tokens.weight.normal_(0, keys["initializer_range"])
    model.to(dtype).save_pretrained(folder, **(save or {}))
    return folder


def load_model(folder):
    model, report = MixtralForCausalLM.from_pretrained(
        folder, dtype=torch.float64, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def sequences(ids, length, numbers):
    """Rows of inputs with one more id for the last target."""
    count = (len(ids) - 1) // length
    rows = [ids[n % count * length :][: length + 1] for n in numbers]
    return torch.from_numpy(np.stack(rows).astype(np.int64))


def layer_balance(router_logits, top_k):
    losses = []
    for logits in router_logits:
        experts = logits.shape[-1]
        chosen = logits.topk(top_k).indices.flatten()
        share = torch.bincount(chosen, minlength=experts) / len(chosen)
        losses.append(experts * (share * logits.softmax(-1).mean(0)).sum())
    return torch.stack(losses).mean()


def accumulate(model, batch, micro_batch, balance="layer", weight=0.01):
    """Adds one step's gradients. Returns its cross-entropy and balance loss."""
    totals = np.zeros(2)
    for rows in batch.split(micro_batch):
        out = model(input_ids=rows[:, :-1], output_router_logits=True)
        loss = F.cross_entropy(out.logits.flatten(0, 1), rows[:, 1:].flatten())
        extra = {
            "layer": layer_balance(out.router_logits, model.config.num_experts_per_tok),
            "pooled": out.aux_loss,
            "none": torch.zeros(()),
        }[balance]
        share = len(rows) / len(batch)
        (share * (loss + weight * extra)).backward()
        totals += [share * loss.item(), share * extra.item()]
    for parameter in model.parameters():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return totals


def parameter_groups(model, weight_decay):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]


def by_saved_name(named):
    """Splits transformers' stacked experts into the tensors of a saved Mixtral."""
    out = {}
    for name, value in named:
        name = name.replace(".mlp.", ".block_sparse_moe.")
        stem, _, last = name.rpartition(".")
        if last == "gate_up_proj":
            for e, both in enumerate(value):
                out[f"{stem}.{e}.w1.weight"], out[f"{stem}.{e}.w3.weight"] = both.chunk(2)
        elif last == "down_proj":
            out.update({f"{stem}.{e}.w2.weight": down for e, down in enumerate(value)})
        else:
            out[name] = value
    return {name: value.detach() for name, value in out.items()}


def assert_each_close(got, want, tolerance):
    assert got.keys() == want.keys()
    for name, value in want.items():
        assert (got[name] - value).abs().max() <= tolerance * value.abs().max(), name


def mean_loss(model, ids, length):
    ids = torch.from_numpy(np.asarray(ids).astype(np.int64))
    total = 0.0
    with torch.no_grad():
        for first in range(0, len(ids) - 1, length):
            row = ids[first : first + length + 1]
            logits = model(input_ids=row[None, :-1]).logits[0]
            total += F.cross_entropy(logits, row[1:], reduction="sum").item()
    return total / (len(ids) - 1)


def our_logits(folder, ids):
    """Through the public C interface."""
    library = ctypes.CDLL(str(BUILD / "libmoiety.so"))
    library.moiety_model_vocab_size.restype = ctypes.c_int64
    model, message = ctypes.c_void_p(), ctypes.create_string_buffer(2048)
    status = library.moiety_model_load(ctypes.byref(model), str(folder).encode(), 0, message)
    assert status == 0, message.value
    ids = np.asarray(ids, np.int32)
    logits = np.empty((len(ids), library.moiety_model_vocab_size(model)), np.float32)
    count = ctypes.c_size_t(len(ids))
    status = library.moiety_model_logits(model, ids.ctypes, count, logits.ctypes, message)
    library.moiety_model_free(model)
    assert status == 0, message.value
    return torch.from_numpy(logits)
