"""Logs in each framework's format, written by the libraries that the frameworks use."""

import copy
import io
import json
import pprint
from pathlib import Path

import yaml

from rlqual.compare.as_json import write_json
from rlqual.compare.comparison import Options, compare_logs
from rlqual.launchlogs import read_log

ARMS = Path(__file__).parent / "arms"
BANNER = "2026-01-05 10:00:00,123\tINFO worker.py:2007 -- Started a local Ray instance."

VERL = {
    "actor_rollout_ref": {
        "actor": {
            "checkpoint": {"contents": ["model", "hf_model", "optimizer", "extra"]},
            "clip_ratio": 0.2,
            "fsdp_config": {"fsdp_size": -1, "param_offload": False, "wrap_policy": {"min_num_params": 0}},
            "kl_loss_coef": 0.001,
            "loss_agg_mode": "token-mean",
            "optim": {"betas": (0.9, 0.999), "lr": 1e-06, "min_lr_ratio": None, "warmup_style": "constant"},
            "ppo_mini_batch_size": 8,
            "use_kl_loss": True,
        },
        "hybrid_engine": True,
        "model": {"override_config": {}, "path": "org/model", "template": "it's a {long}\n\"text\", 'key': 1} " * 4},
        "rollout": {"n": 8, "temperature": 1.0, "tools": [{"name": "a" * 30, "tries": 2}, {"name": "b", "tries": 1}]},
    },
    "algorithm": {"adv_estimator": "grpo", "kl_ctrl": {"kl_coef": 0.01, "type": "fixed"}, "use_kl_in_reward": False},
    "critic": {
        "model": {"lora_rank": 0, "path": "org/critic-with-a-long-name", "tokenizer_path": "org/model-tokenizer"},
        "optim": {"lr": 1e-05, "lr_warmup_steps_ratio": 0.0, "min_lr_ratio": None, "warmup_style": "constant"},
    },
    "data": {"max_response_length": 1024, "seed": 42, "train_batch_size": 16, "train_files": "data/train.parquet"},
    "trainer": {"default_local_dir": "ckpt/a", "experiment_name": "a", "logger": ["console"], "total_epochs": 15},
}
SKYRL = {
    "data": {"train_data": ["data/a", "data/b"]},
    "generator": {
        "n_samples_per_prompt": 8,
        "prompt": "Think.\n\nThen answer: " + "at length " * 20,
        "sampling_params": {"max_generate_length": 1024, "stop": ("</s>", "1"), "temperature": 1.0},
        "system": "many words " * 20 + "end",
    },
    "trainer": {
        "algorithm": {
            "kl_loss_coef": 0.001,
            "loss_reduction": "token_mean",
            "use_kl_in_reward": False,
            "use_kl_loss": True,
        },
        "policy": {"optimizer_config": {"lr": 1e-06}},
        "policy_mini_batch_size": 8,
        "seed": 42,
        "train_batch_size": 16,
    },
}
SLIME = {
    "a_name_that_is_longer_than_the_forty_eight_columns": 3,
    "calculate_per_token_loss": True,
    "eval_prompt_data": ["aime", "data/aime.jsonl"],
    "global_batch_size": 64,
    "kl_coef": 0.0,
    "kl_loss_coef": 0.001,
    "load": None,
    "lr": 1e-06,
    "n_samples_per_prompt": 8,
    "recompute": "none",
    "rollout_batch_size": 16,
    "rollout_max_response_len": 1024,
    "rollout_seed": 42,
    "rollout_temperature": 1.0,
    "seed": 42,
    "use_kl_loss": True,
    "wandb_group": "",
}
NEMO = {
    "grpo": {"num_generations_per_prompt": 8, "num_prompts_per_step": 16, "seed": 42},
    "loss_fn": {"reference_policy_kl_penalty": 0.001, "token_level_loss": True, "use_kl_in_reward": False},
    "policy": {
        "generation": {"max_new_tokens": 1024, "temperature": 1.0},
        "megatron_cfg": {"enabled": False, "optimizer": {"lr": 5e-06}},
        "optimizer": {"kwargs": {"betas": [0.9, 0.999], "lr": 1e-06}},
        "train_global_batch_size": 64,
    },
}
TRL = {
    "beta": 0.001,
    "generation_batch_size": 128,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-06,
    "loss_type": "dapo",
    "max_completion_length": 1024,
    "num_generations": 8,
    "per_device_train_batch_size": 8,
    "seed": 42,
    "steps_per_generation": 4,
    "temperature": 1.0,
}
CURVE = [(1, 0.5, 0.25), (2, 0.75, 0.375), (3, 0.125, 0.625)]  # step, gradient norm, reward


def flat(config, prefix=""):
    found = {}
    for key, value in config.items():
        nested = isinstance(value, dict) and value
        found |= flat(value, f"{prefix}{key}.") if nested else {prefix + key: json.loads(json.dumps(value))}
    return found


def changed(config, changes):
    config = copy.deepcopy(config)
    for dotted, value in changes.items():
        *parents, leaf = dotted.split(".")
        section = config
        for parent in parents:
            section = section[parent]
        section[leaf] = value
    return config


def forwarded(name, pid, text):
    return [f"({name} pid={pid}) {line}" for line in text.split("\n")]


def verl(config=VERL, curve=CURVE, pid=100):
    steps = [f"step:{n} - actor/grad_norm:{norm} - critic/score/mean:{reward}" for n, norm, reward in curve]
    text = "\n".join([pprint.pformat(config), "Size of train dataloader: 29, Size of val dataloader: 1", *steps])
    return [BANNER, *forwarded("TaskRunner", pid, text)]


def skyrl(config=SKYRL, curve=CURVE, pid=200):
    header = "2026-01-05 10:01:00.052 | INFO     | skyrl.train.entrypoints.main_base:run:258 - "
    records = [header + yaml.dump(config), header + "Length of train_dataloader: 29"]
    for n, norm, reward in curve:
        numbers = {"policy/grad_norm": f"{norm:.4f}", "reward/avg_raw_reward": f"{reward:.4f}"}
        records.append(f"{header}Step {n}: \n{pprint.pformat(numbers, width=40)}")
    return [BANNER, *forwarded("skyrl_entrypoint", pid, "\n".join(records))]


def slime(config=SLIME, curve=CURVE, stamp="2026-01-05 10:02:00"):
    lines = ["-" * 24 + " arguments " + "-" * 24]
    lines += [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in sorted(config.items())]
    lines += ["-" * 20 + " end of arguments " + "-" * 21, BANNER]
    for n, norm, reward in curve:
        rollout, step = {"rollout/raw_reward": reward}, {"train/grad_norm": norm}
        text = f"[{stamp}] data.py:7 - rollout {n}: {rollout}\n[{stamp}] model.py:9 - step {n}: {step}"
        lines += forwarded("MegatronTrainRayActor", 300, text)
    return lines


def nemo(config=NEMO, curve=CURVE, pretty=False):
    grpo = ", ".join(f"{key}={value!r}" for key, value in config["grpo"].items())
    call = f"MasterConfig(policy={config['policy']}, loss_fn={config['loss_fn']}, grpo=GRPOConfig({grpo}))"
    lines = ["Final config:", *(pprint.pformat(config) if pretty else call).split("\n")]
    for n, loss, reward in curve:
        lines += [f"{'=' * 25} Step {n}/9 {'=' * 25}", "▶ Training policy...", "📊 Training Results:"]
        lines += [f"  • Loss: {loss:.4f}", f"  • Avg Reward: {reward:.4f}", "⏱️  Timing:", "  • generation: 4.95s (9%)"]
    return lines


def wandb(config=TRL):
    entries = {key: {"desc": None, "value": value} for key, value in config.items()}
    own = {"wandb_version": 1, "_wandb": {"value": {"cli_version": "0.18", "t": {"1": [1, 5]}}}}
    return yaml.dump(own | entries, sort_keys=False).split("\n")[:-1]


def trainer_state(curve=CURVE, logging_steps=1):
    history = [{"grad_norm": norm, "reward": reward, "step": n} for n, norm, reward in curve]
    state = {"global_step": 3, "log_history": history, "logging_steps": logging_steps, "train_batch_size": 16}
    return json.dumps(state, indent=2).split("\n")


COMMAND = [
    "set -x",
    "nohup python3 -m verl.trainer.main_ppo --config-name=ppo.yaml \\",
    "    data.train_batch_size=8 data.truncation='error' \\",
    "    actor_rollout_ref.model.path=$MODEL_PATH/x  \\",
    "    # data.seed=1 \\",
    "    data.val_batch_size=$(( 2 * size )) \\",
    "    actor_rollout_ref.actor.optim.lr=1e-6 +trainer.val_before_train=True \\",
    "    trainer.logger=['console','wandb'] 'trainer.tags=[a b,1]' ++data.cache=null \\",
    "    data.train_batch_size=16 $@ 2>&1 | tee data.log=1",
]
EVERY_FORMAT = {
    "verl": verl(),
    "skyrl": skyrl(),
    "slime": slime(),
    "nemo": nemo(),
    "nemo-pprint": nemo(pretty=True),
    "command": COMMAND,
    "wandb": wandb(),
    "state": trainer_state(),
}


def save(folder, lines, name="run.log"):
    path = folder / name
    path.write_bytes(lines if isinstance(lines, bytes) else "".join(f"{line}\n" for line in lines).encode())
    return path


def only_launch(folder, lines):
    (launch,) = read_log(save(folder, lines)).launches
    return launch


def values(launch):
    return {key: setting.value for key, setting in launch.config.items()}


def content(launch):
    """All that was read, with its types, but not where it stood."""
    facts = {name: fact.value for name, fact in launch.facts.items()}
    steps = [(step.number, step.metrics) for step in (*launch.steps, *launch.rollouts)]
    return repr((launch.framework, values(launch), facts, steps, launch.damage))


def report(paths, **options):
    out = io.StringIO()
    write_json(compare_logs(paths, Options(**options)), out)
    return json.loads(out.getvalue(), parse_constant=int)  # which refuses a bare NaN


def report_of(folder, *logs, **options):
    return report([save(folder, lines, f"{name}.log") for name, lines in zip("abcdef", logs, strict=False)], **options)
