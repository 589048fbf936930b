"""The PPO of Stable-Baselines3, which calls its policy by a method other than forward()."""

import copy

import pytest
import torch

stable_baselines3 = pytest.importorskip("stable_baselines3")

from trainer_checks import gradient_of  # noqa: E402

from gradvar.torch import Monitor  # noqa: E402
from torch_checks import assert_report, stacked  # noqa: E402


def own_gradients(agent, batch):
    policy = copy.deepcopy(agent.policy).double()
    policy.extract_features = lambda observations: observations  # which it would cast to float32
    parameters, rows = dict(policy.named_parameters()), []
    advantages = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
    for n, advantage in enumerate(advantages):
        action = batch.actions[n : n + 1]
        action = action.double() if agent.action_space.shape else action.long()[0]
        value, log_prob, entropy = policy.evaluate_actions(
            batch.observations[n : n + 1].double(), action
        )
        ratio = (log_prob - batch.old_log_prob[n]).exp()
        gain = torch.min(advantage * ratio, advantage * ratio.clamp(0.8, 1.2))
        loss = agent.vf_coef * (value - batch.returns[n]).square() - gain - agent.ent_coef * entropy
        rows.append(gradient_of(loss.sum(), parameters))
    return stacked(parameters, rows)


@pytest.mark.parametrize("environment", ["CartPole-v1", "Pendulum-v1"])
def test_a_sample_is_a_transition(environment):
    sizes = {"n_steps": 16, "batch_size": 8, "n_epochs": 2, "policy_kwargs": {"net_arch": [8]}}
    agent = stable_baselines3.PPO("MlpPolicy", environment, **sizes, ent_coef=0.1, seed=0)
    batches, reports, sample = [], [], agent.rollout_buffer._get_samples
    agent.rollout_buffer._get_samples = lambda *given: batches.append(sample(*given)) or batches[-1]

    def check(*_):
        reports.append(monitor.step())
        agent.policy.action_dist.distribution = None  # it holds a graph, which cannot be copied
        assert_report(reports[-1], own_gradients(agent, batches[-1]), False)

    with Monitor(agent.policy) as monitor, agent.policy.optimizer.register_step_pre_hook(check):
        agent.learn(16)
    assert len(reports) == 4
    assert set(monitor.routes.values()) == {"factors"}
