"""Trainers learn from `LLM`'s rollouts: the example in `scripts/`, and Tunix's GRPO learner."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import InvalidArgument
from scripts import policy_gradient
from tests import tiny

pytestmark = pytest.mark.slow


def test_the_example_raises_its_reward_and_agrees_with_the_engine(tmp_path):
    folder = tiny.write_variant(tmp_path, "gpt2")
    reports = policy_gradient.main(["--model", str(folder), "--steps=24", "--group=4", "--learning-rate=0.02"])
    assert reports[0].reward < 0.3 < 0.7 < reports[-1].reward
    assert max(report.logprob_gap for report in reports) < 2e-3


@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3"])
def test_tunix_learns_from_the_rollouts(tmp_path, family):
    pytest.importorskip("tunix", reason="it needs the tunix extra")
    from importlib import import_module

    import optax
    from flax import nnx
    from transformers import AutoTokenizer
    from tunix.rl import common, rl_cluster
    from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
    from tunix.rl.rollout.base_rollout import RolloutConfig

    from jaxserve.tunix import Rollout

    # Tunix's models use this rope_theta whatever their config says.
    config = tiny.LLAMA | {"rope_theta": 1e6, "rms_norm_eps": 1e-6, "vocab_size": 260}
    folder = tiny.write_model(tmp_path, config | {"model_type": family.replace("llama3", "llama")}, {"": np.ones(1)})
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<pad>")
    module = import_module(f"tunix.models.{family}.model")
    sizes = {"num_layers": 2, "vocab_size": 260, "embed_dim": 32, "hidden_dim": 48, "num_heads": 8, "head_dim": 16}
    described = module.ModelConfig(**sizes, num_kv_heads=2, rope_theta=1_000_000, norm_eps=1e-6)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]).reshape(1, 2), ("fsdp", "tp"))
    with jax.set_mesh(mesh):
        actor = getattr(module, family.capitalize())(described, rngs=nnx.Rngs(0))
    random = np.random.default_rng(0)
    state = nnx.state(actor, nnx.Param)
    noise = jax.tree.map(lambda one: random.normal(one.ndim == 1, 0.2, one.shape).astype("f"), state)
    nnx.update(actor, jax.device_put(noise, jax.tree.map(lambda one: one.sharding, state)))

    steps = 12
    rollout_config = RolloutConfig(max_tokens_to_generate=6, max_prompt_length=8, temperature=1, seed=jax.random.key(0))
    options = tiny.OPTIONS | {"load_format": "dummy"}
    with jax.set_mesh(mesh):
        cluster = rl_cluster.RLCluster(
            actor=actor,
            tokenizer=tokenizer,
            cluster_config=rl_cluster.ClusterConfig(
                role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
                rollout_engine=partial(Rollout, checkpoint=folder, **options),
                training_config=rl_cluster.RLTrainingConfig(
                    actor_optimizer=optax.adam(0.02), eval_every_n_steps=99, max_steps=2 * steps
                ),
                rollout_config=rollout_config,
            ),
        )
    rewards = []

    def reward(prompts, completions, **_):
        rewards.append(list(map(policy_gradient.reward, completions)))
        return rewards[-1]

    learner = GRPOLearner(cluster, GRPOConfig(num_generations=8, num_iterations=2, beta=0), reward)
    with mesh:
        learner.train([{"prompts": np.array(["Hi", "Shout:"])}] * steps)
    rollout = cluster.rollout
    assert rollout.llm.weights_version == 1 + steps
    assert np.mean(rewards[-3:]) > 2 * np.mean(rewards[:3])

    made = rollout.generate(["Hi", "Shout:"], rollout_config)
    tokens = made.left_padded_prompt_tokens, made.tokens
    with mesh:
        theirs = common.compute_per_token_logps(cluster.actor_trainer.model, *tokens, pad_id=0, eos_id=tiny.END)
    ours = rollout.get_per_token_logps(*tokens)
    np.testing.assert_allclose(ours, jnp.where(made.tokens != 0, theirs, 0), atol=2e-3)
    np.testing.assert_allclose(ours[0, : len(made.logprobs[0])], made.logprobs[0], atol=2e-3)
    with pytest.raises(InvalidArgument, match="raise max_prompt_length"):
        rollout.generate(["a" * 9], rollout_config)
    with pytest.raises(InvalidArgument, match="no LoRA"):
        rollout.update_params(nnx.State({"lm_head": {"w_lora_a": nnx.LoRAParam(jnp.ones(2))}}))
