"""Four CPU devices, which JAX can only be given before it starts."""

import re
import sys

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)

import jax.numpy as jnp  # noqa: E402
import pytest  # noqa: E402
from jax import lax  # noqa: E402
from jax.sharding import AxisType, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from jax_checks import assert_close, assert_right, formed, normal, tokens  # noqa: E402

import gradvar.jax  # noqa: E402

SHAPES = {"table": (11, 8), "layers": (2, 8, 8), "time": (8, 8), "up": (8, 12), "bias": (12,)}
PARAMS = {name: normal(*shape) / 2 for name, shape in SHAPES.items()}
BATCH = tokens(24, 3), normal(24, 12)


def loss(params, words, y):
    x = params["table"][words]
    x, _ = lax.scan(lambda h, own: (jnp.tanh(h @ own), None), x, params["layers"])
    h, _ = lax.scan(lambda h, row: (jnp.tanh(h @ params["time"] + row), None), x[0], x)
    penalty = 0.01 * (params["up"] ** 2).sum()
    return jnp.sin(h @ params["up"] + params["bias"] - y).sum() + penalty


def placed(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


kind = AxisType[sys.argv[1]]
exact = formed(loss, PARAMS, *BATCH)
measure = gradvar.jax.value_and_grad(loss, variance=True)

# Several steps in each device's loop over samples.
gradvar.jax._totals._CHUNK_ON_CPU = 300
line = jax.make_mesh((4,), ("data",), (kind,))
params, batch = placed(PARAMS, line), placed(BATCH, line, "data")
with jax.set_mesh(line):
    for function in (measure, gradvar.jax.value_and_grad(loss)):
        program = jax.jit(function).lower(params, *batch).compile()
        results = program(params, *batch)
        assert_right(jax.device_get(results), PARAMS, *exact, 1e-11)
        assert results[2].squared_norms.sharding.spec == P("data")
        # No device gets another's samples.
        assert not re.findall("all-gather|all-to-all|collective-permute", program.as_text())
    kept = gradvar.jax.per_sample_gradients(loss, params, *batch)
    assert_close(gradvar.squared_norms(kept), results[2].squared_norms, 1e-11)

# With a weight sharded too, and no mesh in the context.
grid = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
params = placed(PARAMS, grid) | {"up": placed(PARAMS["up"], grid, None, "model")}
results = measure(params, *placed(BATCH, grid, "data"))
assert_right(jax.device_get(results), PARAMS, *exact, 1e-11)

if kind == AxisType.Explicit:
    local = jax.shard_map(measure, mesh=line, in_specs=(P(), P("data"), P("data")), out_specs=P())
    with pytest.raises(ValueError, match=r"under shard_map.*mixes samples"):
        jax.jit(local)(placed(PARAMS, line), *batch)
else:

    def of_shard(params, *batch):
        own = jax.tree.map(lambda leaf: leaf + 0 * batch[1][0, 0], params)  # now it varies too
        return measure(own, *batch)[2].noise[None]

    specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P("data")}
    noises = jax.jit(jax.shard_map(of_shard, mesh=line, **specs))(placed(PARAMS, line), *batch)
    each = [g.reshape(4, 6, -1).var(1, ddof=1).sum(1) for g in exact[1]]
    assert_close(noises, sum(each), 1e-11)

    mapped = jax.pmap(lambda *shard: measure(PARAMS, *shard)[2].noise)
    assert_close(mapped(*(x.reshape(4, 6, -1) for x in BATCH)), sum(each), 1e-11)
