"""The loss, the advantages and the optimizer that a verl configuration asks for."""

import math
from dataclasses import replace
from typing import Any

from rlqual.evidence.declaration import CRITIC, DeclaredObjective, DeclaredOptimizer

_AGGREGATIONS = {
    "token-mean": "token_mean",
    "token-sum": "token_sum",
    "seq-mean-token-mean": "sample_mean",
    "seq-mean-token-sum": "sample_sum",
    "seq-mean-token-sum-norm": "constant",
}
_KL_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
_OTHERWISE_IN_TRL = ("cispo", "sapo", "vespo", "gmpo")


def loss_settings(actor: Any) -> dict[str, Any]:
    """From the configuration's `actor` section, or from a worker's copy of it."""
    mode, kl = actor.policy_loss.get("loss_mode", "vanilla"), str(actor.kl_loss_type)
    low, high = (actor.clip_ratio if own is None else own for own in (actor.clip_ratio_low, actor.clip_ratio_high))
    return {
        "name": "grpo" if mode == "vanilla" else f"verl_{mode}" if mode in _OTHERWISE_IN_TRL else mode,
        "aggregation": _AGGREGATIONS.get(actor.loss_agg_mode, actor.loss_agg_mode),
        "clip_low": float(low),
        "clip_high": float(high),
        "dual_clip": float(actor.clip_ratio_c),
        "kl_beta": float(actor.kl_loss_coef) if actor.use_kl_loss else 0.0,
        "kl_estimator": "k2" if kl.endswith("+") else _KL_ESTIMATORS.get(kl, kl),  # a plus takes the slope of k2
        "entropy_coef": float(actor.entropy_coeff),
    }


def declared_objective(config: Any) -> DeclaredObjective:
    algorithm, actor, estimator = config.algorithm, config.actor_rollout_ref.actor, str(config.algorithm.adv_estimator)
    penalty = algorithm.kl_penalty.removesuffix("+")
    objective = DeclaredObjective(
        **loss_settings(actor),
        constant_length=actor.loss_scale_factor or config.actor_rollout_ref.rollout.response_length,
        kl_in_reward=float(algorithm.kl_ctrl.kl_coef) if algorithm.use_kl_in_reward else 0.0,
        reward_kl_estimator=_KL_ESTIMATORS.get(penalty, penalty),
    )
    if estimator in ("grpo", "grpo_vectorized"):
        objective = replace(objective, std="group_sample" if algorithm.norm_adv_by_std_in_grpo else "none")
    elif estimator in ("rloo", "rloo_vectorized"):
        objective = replace(objective, baseline="leave_one_out", std="none")
    else:
        objective = replace(objective, estimator=estimator, baseline=CRITIC if estimator == "gae" else None)
    correction = algorithm.get("rollout_correction") or {}
    if not correction.get("rollout_is") or correction.get("bypass_mode"):
        return objective
    *low, high = map(float, str(correction["rollout_is_threshold"]).split("_"))
    rule = f"{correction['rollout_is']}_{'mask' if low else 'truncate'}"
    return replace(objective, importance=rule, importance_low=sum(low), importance_high=high)


def declared_optimizer(optim: Any, job_steps: int, steps: int, updates_per_step: int) -> DeclaredOptimizer:
    """The schedule moves once a step, however many updates that has."""
    own = dict(optim.get("override_optimizer_config") or {})
    is_adamw = (optim.get("optimizer"), optim.get("optimizer_impl")) == ("AdamW", "torch.optim")
    betas, lr = own.get("betas", optim.get("betas")), float(own.get("lr", optim.lr))
    rates = [lr * _factor(optim, done, job_steps) for done in range(steps) for _ in range(updates_per_step)]
    return DeclaredOptimizer(
        name="adamw" if is_adamw else None,
        lr=lr,
        betas=(float(betas[0]), float(betas[1])) if is_adamw else None,
        eps=float(own.get("eps", 1e-8)) if is_adamw else None,
        weight_decay=float(own.get("weight_decay", optim.weight_decay)),
        clip_norm=float(optim.clip_grad),
        schedule=None,
        rates=rates,
    )


def warmup_steps(optim: Any, job_steps: int) -> int:
    given = optim.lr_warmup_steps or 0
    return int(given if given > 0 else optim.lr_warmup_steps_ratio * job_steps)


def _factor(optim: Any, done: int, job_steps: int) -> float:
    is_cosine = (optim.get("warmup_style") or optim.get("lr_scheduler_type")) == "cosine"
    done += is_cosine and not optim.get("zero_indexed_step", True)
    if done < (warmup := warmup_steps(optim, job_steps)):
        return done / warmup
    if not is_cosine:
        return 1.0
    wave, floor = (
        math.cos(2 * math.pi * optim.num_cycles * (done - warmup) / max(1, job_steps - warmup)),
        optim.min_lr_ratio,
    )
    return float((floor or 0) + (1 - (floor or 0)) * (1 + wave) / 2)
