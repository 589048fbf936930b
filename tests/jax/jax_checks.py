"""Comparing gradvar.jax with vmap(grad) in float64."""

import jax
import jax.numpy as jnp
import numpy as np

import gradvar

N = 6


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def tokens(*shape, words=11):
    return np.random.default_rng(shape).integers(words, size=shape)


def score(outputs):
    return jnp.sin(outputs.ravel().astype(float) + jnp.arange(outputs.size)).sum()


def cast(tree, dtype):
    def leaf(x):
        return jnp.asarray(x, dtype if jnp.issubdtype(x.dtype, jnp.floating) else None)

    return jax.tree.map(leaf, tree)


def formed(loss, params, *batch):
    """Each example's loss, and the leaves of its gradient."""
    with jax.enable_x64(True):
        each = jax.jit(jax.vmap(jax.value_and_grad(loss), (None, *[0] * len(batch))))
        losses, gradients = each(*cast((params, *batch), "float64"))
        return np.asarray(losses), [np.asarray(leaf) for leaf in jax.tree.leaves(gradients)]


def assert_close(got, expected, tolerance, scale=None):
    got, expected = np.asarray(got, np.float64), np.asarray(expected)
    assert got.shape == expected.shape
    scale = np.abs(expected).max(initial=0) if scale is None else scale
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_right(results, params, losses, gradients, tolerance):
    value, grads, report = results
    flat = np.concatenate([g.reshape(len(g), -1) for g in gradients], axis=1)
    variances, mean = flat.var(0, ddof=1), flat.mean(0)
    noise = variances.sum()
    signal = mean @ mean - noise / len(flat)
    assert_close(value, losses.mean(), tolerance, np.abs(losses).max())
    assert_close(report.squared_norms, (flat**2).sum(1), tolerance)
    assert_close(report.noise, noise, tolerance)
    assert_close(report.signal, signal, tolerance, mean @ mean + noise)
    assert_close(report.snr, signal / noise, tolerance, 1 + mean @ mean / noise)
    assert jax.tree.structure(grads) == jax.tree.structure(params)
    for got, each in zip(jax.tree.leaves(grads), gradients, strict=True):
        assert_close(got, each.mean(0), tolerance, np.abs(flat).max())
    if report.variance is not None:
        assert jax.tree.structure(report.variance) == jax.tree.structure(params)
        for got, each in zip(jax.tree.leaves(report.variance), gradients, strict=True):
            assert (got >= 0).all()
            assert_close(got, each.var(0, ddof=1), tolerance, variances.max())


def check(loss, params, *batch, dtype="float64", tolerance=1e-11):
    """All three ways in, in one compiled program where they can be."""
    with jax.enable_x64(dtype == "float64"):
        params, batch = cast((params, batch), dtype)
        losses, gradients = formed(loss, params, *batch)
        ways = [gradvar.jax.value_and_grad(loss, variance=flag) for flag in (False, True)]
        results = jax.jit(lambda *given: [way(*given) for way in ways])(params, *batch)
        for each in results:
            assert_right(each, params, losses, gradients, tolerance)
        assert [each[2].variance is None for each in results] == [True, False]
        kept = gradvar.jax.per_sample_gradients(loss, params, *batch)
        assert jax.tree.structure(kept) == jax.tree.structure(params)
        largest = max(np.abs(each).max(initial=0) for each in gradients)
        for got, each in zip(jax.tree.leaves(kept), gradients, strict=True):
            assert_close(
                got.materialize() if each.size else np.empty(got.shape), each, tolerance, largest
            )
        numbered = (dict(enumerate(each)) for each in (jax.tree.leaves(kept), gradients))
        assert_close(*(gradvar.sketch(each, 24) for each in numbered), tolerance + 1e-5)
        assert_close(gradvar.snr(kept).noise, float(results[0][2].noise), tolerance)
        return results[1]
