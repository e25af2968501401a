"""Trains CartPole through a farm with the cross-entropy method. Its records go to ./rollouts."""

from typing import Any

import numpy as np

import rollfarm

Array = np.ndarray[Any, Any]

ENVS = 100
ELITE = 10
GOAL = 475
GENERATIONS = 30


def returns(envs: rollfarm.gym.VecEnv, weights: Array, seed: int) -> Array:
    """Plays one episode in each environment, with its row of `weights` as a linear policy."""
    observations, _ = envs.reset(seed=seed)
    totals, playing = np.zeros(ENVS), np.arange(ENVS)
    while len(playing):
        envs.send(((observations * weights[playing]).sum(axis=1) > 0).astype(int), playing)
        observations, rewards, terminated, truncated, info = envs.recv()
        totals[info["env_id"]] += rewards
        going_on = ~(terminated | truncated)
        observations, playing = observations[going_on], info["env_id"][going_on]
    return totals


def main() -> None:
    random = np.random.default_rng(0)
    mean, spread = np.zeros(4), np.ones(4)
    with rollfarm.gym.make_vec("CartPole-v1", ENVS, run="cartpole") as envs:
        for generation in range(GENERATIONS):
            seed = 2 * generation * ENVS
            candidates = random.normal(mean, spread, (ENVS, 4))
            elite = candidates[np.argsort(returns(envs, candidates, seed))[-ELITE:]]
            mean, spread = elite.mean(axis=0), elite.std(axis=0) + 0.05
            score = returns(envs, np.tile(mean, (ENVS, 1)), seed + ENVS).mean()
            print(f"generation {generation}: mean return over {ENVS} new episodes is {score:.1f}")
            if score >= GOAL:
                return
    raise SystemExit(f"no policy reached {GOAL}")


if __name__ == "__main__":
    main()
