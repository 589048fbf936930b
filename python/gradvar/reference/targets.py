"""The variance over a class of targets, with every gradient and every pair of points formed."""

import numpy as np

from gradvar.reference.parity import Array


def pair_terms(gradients: Array, slopes: Array) -> Array:
    """[n, m]: the mean over targets of the product of two points' centred loss gradients."""
    flat, centred = gradients.reshape(len(gradients), -1), slopes - slopes.mean(axis=0)
    return np.asarray((centred.T @ centred) * (flat @ flat.T) / len(slopes))


def target_variance(gradients: Array, slopes: Array, groups: int = 64) -> dict[str, float]:
    count = len(gradients)
    by_target = slopes @ gradients.reshape(count, -1) / count
    terms = pair_terms(gradients, slopes)
    return {
        "value": float(terms[~np.eye(count, dtype=bool)].mean()),
        "plugin": float(by_target.var(axis=0).sum()),
        "stderr": _standard_error(terms, min(groups, count)) if count >= 4 else np.inf,
    }


def _standard_error(terms: Array, groups: int) -> float:
    """Fits mean + u_a + u_b to the mean term of each pair of groups, by least squares."""
    count = len(terms)
    member = np.arange(count) % groups == np.arange(groups)[:, None]
    sizes = member.sum(axis=1)
    a, b = np.triu_indices(groups, 1)
    means = (member @ terms @ member.T)[a, b] / (sizes[a] * sizes[b])
    design = np.eye(groups)[a] + np.eye(groups)[b]
    fitted = design @ np.linalg.solve(design.T @ design, design.T @ means)
    residual = np.square(means - fitted).sum() / (len(means) - groups)
    explained = np.square(fitted - means.mean()).sum() / (groups - 1)
    of_points = max(explained - residual, 0) / (groups - 2) / np.mean(1 / sizes)
    of_pairs = residual / np.mean(1 / (sizes[a] * sizes[b]))
    return float(np.sqrt(4 * of_points / count + 2 * of_pairs / (count * (count - 1))))
