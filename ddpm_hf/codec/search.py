"""The step that the paper leaves open: to send a draw from q in about KL(q ‖ p) bits.

With the residual r = x_0 − x̂_0 and a round's pace δ, log q / p of a step is √δ · Σ ⟨vector, r⟩ − rounds · δ · ‖r‖² / 2.
Each vector depends on two bytes alone, so Viterbi's algorithm finds the largest sum among all codes.
"""

import numpy as np
import torch
from torch import Tensor

from ddpm_hf.codec import vectors
from ddpm_hf.codec.receiver import Received

# The share of the sum that a pace is taken to lose when it is off by a factor of e. log q / p alone has 1 / 8, but a
# wrong pace also misleads the network about the noise.
MISMATCH_COST = 0.3


def likeliest_code(residual: Tensor, state: Received, rounds: int, lanes: int) -> np.ndarray:
    """The next step's bytes, as (rounds, lanes)."""
    # For each byte of a round: the most that later rounds can add, and the byte that then follows it.
    later = torch.zeros(lanes, 256)
    followers = np.empty((rounds, lanes, 256), np.uint8)
    for place in reversed(range(1, rounds)):
        for some, scores in vectors.scores(residual, state.sent + place * lanes, lanes):
            later[some], best = scores.add_(later[some, None]).max(2)
            followers[place, some] = best.numpy()
    for some, scores in vectors.scores(residual, state.sent, lanes):
        later[some] += scores[:, 0]
    code = np.empty((rounds, lanes), np.uint8)
    code[0] = later.argmax(1).numpy()
    code[0, 0] = _with_best_pace(later, lanes * state.next_paces(), rounds * float(residual.square().sum()))
    for place in range(1, rounds):
        code[place] = followers[place, np.arange(lanes), code[place - 1]]
    return code


def _with_best_pace(sums: Tensor, paces: Tensor, energy: float) -> int:
    """The first byte of the first lane, given each lane's best sum for each first byte."""
    totals = sums[0].double() + sums[1:].amax(1).double().sum()
    likeliest_pace = (totals.max() / energy).square()
    mismatches = (paces / likeliest_pace).log().square()
    return int((totals / totals.max() - MISMATCH_COST * mismatches).argmax())
