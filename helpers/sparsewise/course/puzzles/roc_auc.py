"""Chapter 12: ROC-AUC from its meaning."""

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from sparsewise.course.exercises import Exercise


def make_case(number: int) -> tuple[Tensor, Tensor]:
    if number == 0:
        return torch.tensor([0.9, 0.5, 0.2]), torch.tensor([0.5, 0.1, 0.3])
    return torch.randint(2, 9, (3 + number,)) / 8, torch.randint(7, (3 + number + number % 2,)) / 8


def by_scikit_learn(edge_scores: Tensor, non_edge_scores: Tensor) -> float:
    labels = [1] * len(edge_scores) + [0] * len(non_edge_scores)
    return roc_auc_score(labels, torch.cat([edge_scores, non_edge_scores]))


exercise = Exercise(
    make_case,
    by_scikit_learn,
    "`edge_scores[:, None] - non_edge_scores` has one entry for each match. Count its signs.",
)


@exercise.mistake("A tie counts as a loss here. It should count as half a win.")
def loses_ties(edge_scores: Tensor, non_edge_scores: Tensor) -> Tensor:
    return (edge_scores[:, None] > non_edge_scores).float().mean()


@exercise.mistake("A tie counts as a whole win here. It should count as half of one.")
def wins_ties(edge_scores: Tensor, non_edge_scores: Tensor) -> Tensor:
    return (edge_scores[:, None] >= non_edge_scores).float().mean()


@exercise.mistake("Each edge meets only one non-edge here. It should meet all of them.")
def compares_in_step(edge_scores: Tensor, non_edge_scores: Tensor) -> Tensor:
    return ((edge_scores - non_edge_scores).sign().mean() + 1) / 2


@exercise.mistake("That is the share that the non-edges win. Turn the comparison round.")
def swaps_the_sides(edge_scores: Tensor, non_edge_scores: Tensor) -> float:
    return by_scikit_learn(non_edge_scores, edge_scores)


@exercise.mistake("That is a percentage. Return a share from 0 to 1.")
def gives_percent(edge_scores: Tensor, non_edge_scores: Tensor) -> float:
    return 100 * by_scikit_learn(edge_scores, non_edge_scores)
