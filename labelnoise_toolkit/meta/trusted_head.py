"""What the trusted rows say about a row, and how far to believe it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .noisy_head import ramp

_LINEAR_SHARE = 1.5
_NUGGET = 0.2
_PRIOR_PRECISION = 3.0
_TO_LOGITS = 5.0  # brings a regression on one-hot labels to the scale of logits, where one prior suits all sources


class TrustedHead:
    """A Gaussian process on the trusted rows, pooled with the noisy head by leave-one-out cross-validation.

    The kernel is linear in the earlier views and Gaussian in the last. Where the trusted rows carry the label first
    given, a second Gaussian term joins only rows that were given the same label. It learns that "near here, label j
    really means c", which is what feature-dependent noise needs and no transition matrix can say.

    The pool is a weighted sum of logits, with weights that all classes share. Its prior is the noisy head alone, so
    the trusted rows gain weight only as they prove themselves.
    """

    def __init__(self, state: dict[str, Tensor]) -> None:
        self.state = state

    def logits(self, views: list[Tensor], scores: Tensor, given: Tensor) -> Tensor:
        """Pooled logits. ``scores`` are the noisy head's; an unlabelled row's ``given`` is the number of classes."""
        state, last = self.state, views[-1]
        # Rows are columns here: a product with few output columns is several times slower on a CPU.
        near = torch.addmm(state["trusted.offset"], state["trusted.centres"], last.T)
        near = near.sub_(torch.linalg.vecdot(last, last).mul_(state["trusted.sharpness"])).clamp_(max=0).exp_()
        plain = torch.addmm(state["trusted.bias"], state["trusted.dual"], near)
        for number, view in enumerate(views[:-1] or views):
            plain.addmm_(state[f"trusted.weight{number}"], view.T)
        weights = state["trusted.pool"].index_select(0, given).unsqueeze(2).unbind(1)
        pooled = (weights[0] * scores).addcmul_(weights[1], plain.T)
        if "trusted.members" in state:
            local = state["trusted.dual"] @ near.mul_(state["trusted.members"].index_select(0, given).T)
            pooled.addcmul_(weights[2], local.T).add_(state["trusted.table"].index_select(0, given))
        return pooled

    def refit(self, views: list[Tensor], scores: Tensor, true: Tensor, given: Tensor | None) -> None:
        """Fit to trusted rows, on which the noisy head gave ``scores``."""
        state, classes = self.state, scores.shape[1]
        onehot = F.one_hot(true, classes).to(scores)
        members = None if given is None else F.one_hot(given, classes + 1).T.to(scores).contiguous()
        plain, local = self._regress(views, onehot, None if members is None else members[given])
        base, evidence = scores, [scores, plain]
        weights = _pool(evidence, true, [1, 0])
        pool = F.pad(weights, (0, 1)).repeat(classes + 1, 1)
        if given is not None and members is not None and local is not None:
            # P(given | true), counted on the trusted rows and drawn towards the anchors' matrix.
            counts = 2 * state["noisy.transition"].T + members[:-1] @ onehot
            left_out = ((counts[given] - onehot).clamp(min=1e-8) / (counts.sum(0) - onehot)).log()
            likelihood = state["noisy.likelihood"]
            evidence += [local, likelihood[given], left_out, 3 * members[:-1].T]
            base, weights = scores + likelihood[given], _pool(evidence, true, [1, 0, 0, 1, 0, 0])
            pool[:-1] = weights[:3]
            table = weights[3] * likelihood
            table[:-1] += weights[4] * (counts / counts.sum(0)).log()
            table.diagonal().add_(3 * weights[5])
            state["trusted.table"], state["trusted.members"] = table, members
            wrong = true.ne(given).to(scores)
            state["trusted.doubt"] = ramp((members @ wrong + wrong.mean()) / (members.sum(1) + 1), 0, 0.3)[:, None]
        pooled = torch.stack(evidence, 2) @ weights
        right_before, right = ((z.argmax(1) == true).to(scores) for z in (base, pooled))
        # The share of the noisy head's errors that pooling removes, less what luck could explain.
        change = right - right_before
        gain = (change.sum() - change.abs().sum().sqrt() / 2) / (1 - right_before).sum().clamp(min=1)
        if given is not None:
            # Few rows give few errors to count. The log loss is steadier, once calibration and fitting are allowed for.
            before, after = (F.cross_entropy(z, true, reduction="sum") for z in (base, pooled))
            gain = gain.maximum((before - after - 3) / (before + 3) - 0.15)
        state["trusted.pool"], state["trusted.gain"], state["trusted.accuracy"] = pool, gain, right.mean()
        # Trusted rows have no say about a class that they lack.
        state["trusted.covered"] = F.pad(onehot.amax(0), (0, 1), value=1)[:, None]

    def _regress(self, views: list[Tensor], onehot: Tensor, same_label: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Fit the Gaussian process, and give its two terms' predictions for each row had that row been left out."""
        state, rows = self.state, len(onehot)
        means = [view.mean(0) for view in views]
        centred = [view - mean for view, mean in zip(views, means)]
        variances = [(view.square().sum() / rows).clamp(min=1e-5) for view in centred]
        sharpness = 0.5 / variances[-1]
        near = centred[-1] @ centred[-1].T
        lengths = near.diagonal().clone()
        near = near.mul_(2).sub_(lengths).sub_(lengths[:, None]).mul_(sharpness).exp_()
        linear = range(max(len(views) - 1, 1))
        scaled = [centred[n] * (_LINEAR_SHARE / len(linear) / variances[n]) for n in linear]
        # Noise that depends on the class alone has no local pattern, and fitting one would only blur the rest.
        local_share = 1 - 0.95 * state["noisy.classwise"]
        local = None if same_label is None else same_label.mul_(near).mul_(local_share)
        kernel = near if local is None else near.add_(local)
        for n in linear:
            kernel.addmm_(scaled[n], centred[n].T)
        kernel.diagonal().add_(_NUGGET + 0.3 * local_share)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
        shares = onehot.mean(0)
        dual = _TO_LOGITS * inverse @ (onehot - shares)

        state["trusted.dual"], state["trusted.sharpness"] = dual.T.contiguous(), sharpness
        state["trusted.centres"] = 2 * sharpness * views[-1]
        state["trusted.offset"] = -sharpness * views[-1].square().sum(1, keepdim=True)
        state["trusted.bias"] = _TO_LOGITS * shares[:, None]
        for n in linear:
            state[f"trusted.weight{n}"] = dual.T @ scaled[n]
            state["trusted.bias"] -= state[f"trusted.weight{n}"] @ means[n][:, None]

        residual = dual / inverse.diagonal()[:, None]
        whole = _TO_LOGITS * (onehot + (shares - onehot) / rows) - residual
        if local is None:
            return whole, None
        local = local @ dual - torch.einsum("ij,ij->i", local, inverse)[:, None] * residual
        return whole - local, local / local_share


def _pool(evidence: list[Tensor], true: Tensor, prior: list[float]) -> Tensor:
    """Weights for a sum of logits, by Newton's method on the log loss with a Gaussian prior."""
    rows = max(128, 2**17 // evidence[0].shape[1])  # a few weights need few rows, however many classes there are
    stack = torch.stack([logits[:rows].T for logits in evidence])  # (sources, classes, rows)
    stack = stack - stack.gather(1, true[:rows].expand(len(stack), 1, -1))  # the true class scores 0
    centre = stack.new_tensor(prior)
    weights = torch.zeros_like(centre)  # the centre can be saturated, where Newton stalls
    flat, precision = stack.flatten(1), _PRIOR_PRECISION * torch.eye(len(stack)).to(stack)
    steps = stack.new_tensor([1.6, 1, 0.3, 0.05])[:, None]
    for _ in range(6):
        weighted = stack * (weights @ flat).view(stack.shape[1:]).softmax(0)
        mean = weighted.sum(1)
        hessian = weighted.flatten(1) @ flat.T - mean @ mean.T + precision
        tried = weights - steps * torch.linalg.solve(hessian, mean.sum(1) + precision @ (weights - centre))
        losses = (tried @ flat).view(len(tried), *stack.shape[1:]).logsumexp(1).sum(1)
        weights = tried[(losses + _PRIOR_PRECISION / 2 * (tried - centre).square().sum(1)).argmin()]
    return weights
