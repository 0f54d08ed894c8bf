"""Carry over what the default method of formats 1 and 2 had learned."""

import torch
from torch.nn import functional as F

from .._state import State, under
from ..meta.migration import teacher_entries
from .config import RelabelConfig


def relabeller_entries(old: State, runs_model: bool, config: RelabelConfig) -> State:
    """A bank keeps its soft labels, and a net its teacher, matrix and Gaussian process. The next step refits the rest.

    No label was held out under those formats, so what has been memorised cannot be measured. The gate therefore starts
    open, as that method's always was.
    """
    new = teacher_entries(old) if runs_model else {}
    if "dials" not in old:  # it was saved during warm-up
        return new
    new |= {"gate.memorising": torch.tensor(1.0)}
    new["noise.disagreement"] = old["noisy.rate"]
    if "trust" in old:
        new |= {"gate.trust": old["trust"].float(), "trusted_fit.accuracy": old["trusted.accuracy"]}
    if "bank" not in old:
        new["noise.columns"] = F.pad(old["noisy.transition"].T.log(), (0, 0, 0, 1))
        return new | (_process_entries(old, config) if "trusted.pool" in old else {})
    # With no noise model yet, a row's posterior is the softmax of its entry. Dated step 1, that entry is replaced at
    # the row's next visit, as it must be: it has counted the given label already.
    probs = old["bank"].to(torch.promote_types(old["bank"].dtype, torch.float32), copy=True)
    visited = (probs.sum(1) > 0).float()
    log_probs = probs.div_(probs.amax(1, keepdim=True)).nan_to_num_().clamp_(min=torch.finfo(probs.dtype).tiny).log_()
    return new | {"bank.model.values": log_probs.to(old["bank"].dtype), "bank.model.visited": visited}


def _process_entries(old: State, config: RelabelConfig) -> State:
    """The Gaussian process had the same kernel, on features that were neither centred nor scaled."""
    process, scale = under(old, "trusted."), (2 * old["trusted.sharpness"]).sqrt()
    layers = [process[key] for key in sorted(process) if key.startswith("weight")]
    slopes, last_width = torch.cat(layers, 1), process["centres"].shape[1]
    only_last = "noisy.early" not in old  # the one layer then served both kernels
    scales = F.pad(scale.expand(last_width), (0 if only_last else slopes.shape[1], 0), value=1)
    shared, local = old["trust"] * process["pool"][0, 1:].clamp(min=0)
    entries = {
        "means": torch.zeros_like(scales),
        "scales": scales,
        "points": process["centres"] / scale,
        "slopes": slopes / scales[: slopes.shape[1]] / ((config.linear_kernel or 1) / len(layers)) ** 0.5,
        "duals": process["dual"],
    }
    entries |= {"given": process["members"][:-1].T} if "members" in process else {}
    weights = torch.tensor([1, shared, local, 1], dtype=torch.float32)
    pool = {"pool.weights": weights, "pool.offsets": shared * process["bias"][:, 0]}
    return pool | {f"steering.process.{key}": value for key, value in entries.items()}
