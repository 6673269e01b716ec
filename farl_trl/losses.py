"""The losses of the forgetting step. Each tensor is batch x tokens, unless it says otherwise."""

import torch
from torch.nn.functional import logsigmoid

# In float32 a well-memorised answer has a probability of exactly 1.
_LEAST_DOUBT = 1e-6


def npo_loss(
    logps: torch.Tensor, ref_logps: torch.Tensor, mask: torch.Tensor, beta: float
) -> torch.Tensor:
    """Eq. 3: the mean over rows of `-beta * log sigmoid(-mean log-ratio of the row's answer)`.

    As printed in the paper, `beta` weights the loss and is not a temperature inside the sigmoid.

    Args:
        logps: The policy's log-probability of each token, batch x tokens.
        ref_logps: The reference's, which take no gradient.
        mask: True or 1 at the answer's tokens.
        beta: The loss's weight.
    """
    log_ratios = torch.where(mask.bool(), logps - ref_logps.detach(), 0)
    return -beta * logsigmoid(-log_ratios.sum(-1) / mask.sum(-1).clamp(min=1)).mean()


def overwriting_loss(
    logps: torch.Tensor, mask: torch.Tensor, taught: torch.Tensor, beta: float
) -> torch.Tensor:
    """`beta` times the mean of `-log p` in rows that are `taught`, else of `-log(1 - p) - p`.

    p is the whole answer's probability. Both terms fade once the model complies: their pulls on
    the answer's logit are 1 - p and p squared. Eq. 3 keeps pulling on what is long forgotten.
    """
    logp = torch.where(mask.bool(), logps, 0).sum(-1)
    untaught = torch.log(_LEAST_DOUBT - logp.expm1()) + logp.exp()
    return -beta * torch.where(taught, logp, untaught).mean()
