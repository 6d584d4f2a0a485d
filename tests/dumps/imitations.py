"""Files shaped as slime, Miles and verl write them. The checkpoints come from torch's own writer."""

import copy
import json
import random
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from rlqual.adapters.dumps.options import DumpOptions
from rlqual.adapters.dumps.run import read_dumps
from rlqual.gates.judgement import judge

MIXED = [[1.0, 0.0, 0.0, 1.0], [0.0, 0.0, 0.0, 0.0], [0.25, 1.0, 0.0, 0.5]]
FLAT = [[0.7] * 8, [0.3] * 8]  # float32 leaves these an advantage
PER_TOKEN = ("advantages", "log_probs", "rollout_log_probs", "ref_log_probs")


def audit(folder, **options):
    """Each gate's result by name, and the judgement under "all"."""
    judgement = judge(read_dumps(folder, DumpOptions(**options)))
    assert not any("contradict" in problem for problem in judgement.broke_off), judgement.broke_off
    return {result.gate: result for result in judgement.results} | {"all": judgement}


def outcome(result):
    """Its status, or `held` for a pass and for a weaker form that found nothing wrong."""
    weaker = result.measured.get("weaker_form_held") and "is damaged" not in result.cause
    return "held" if result.status == "pass" or weaker else result.status


def with_status(results, status):
    return {result.gate for result in results["all"].results if outcome(result) == status}


def save(value, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path)


def edit(path, change):
    document = torch.load(path, weights_only=True)
    change(document)
    torch.save(document, path)


def draw(rollout, rewards=MIXED, seed=0, prompts_of=None, tools=False):
    generator, samples = random.Random(f"{seed} {rollout}"), []
    for number, group in enumerate(rewards):
        prompt = (rollout if prompts_of is None else prompts_of) * len(rewards) + number
        for reward in group:
            length = generator.randint(9, 20)
            mask = [int(not 3 <= at < 6) for at in range(length)] if tools else None
            logprobs = [-generator.expovariate(0.7) * (not mask or mask[at]) for at in range(length)]
            samples.append(
                {
                    "group_index": rollout * len(rewards) + number,
                    "index": rollout * 100 + len(samples),
                    "rollout_id": None,
                    "prompt": [{"role": "user", "content": f"question {prompt}"}],
                    "tokens": [1, 50 + prompt, *[7] * number, *(generator.randrange(3, 999) for _ in range(length))],
                    "response": f"answer {generator.random()}",
                    "response_length": length,
                    "label": "4",
                    "reward": reward,
                    "loss_mask": mask,
                    "rollout_log_probs": logprobs,
                    "weight_versions": [str(rollout + 1)],
                    "remove_sample": False,
                    "status": "completed",
                    "metadata": {},
                }
            )
    return samples


def normalise(samples, centre=True, scale=True, key="group_index"):
    values = torch.tensor([sample["reward"] for sample in samples], dtype=torch.float32)
    for group in {sample[key] for sample in samples} if centre else ():
        own = torch.tensor([sample[key] == group for sample in samples])
        centred = values[own] - values[own].mean()
        values[own] = centred / (centred.std() + 1e-6) if scale else centred
    return values.tolist()


def convert(samples, normalised=None, whiten=False, noise=0.02, reference=False):
    generator, rows = torch.Generator().manual_seed(0), []
    for at, (sample, reward) in enumerate(zip(samples, normalised or normalise(samples), strict=True)):
        length, sampler = sample["response_length"], torch.tensor(sample["rollout_log_probs"])
        mask = torch.tensor(sample["loss_mask"] or [1] * length, dtype=torch.int32) * (not sample["remove_sample"])
        trainer = torch.where(mask > 0, sampler + noise * torch.randn(length, generator=generator), -9.0).clamp(max=0)
        row = {
            "tokens": torch.tensor(sample["tokens"]),
            "total_lengths": len(sample["tokens"]),
            "response_lengths": length,
            "loss_masks": mask,
            "rewards": reward,
            "truncated": int(sample["status"] == "truncated"),
            "sample_indices": sample["index"],
            "advantages": torch.full((length,), reward),
            "log_probs": trainer,
            "rollout_log_probs": sampler,
        }
        rows.append(row | {"position": at, "raw": sample["reward"]} | ({"ref_log_probs": trainer} if reference else {}))
    if whiten:
        kept = torch.cat([row["advantages"][row["loss_masks"] > 0] for row in rows])
        for row in rows:
            row["advantages"] = (row["advantages"] - kept.mean()) * torch.rsqrt(kept.var() + 1e-8)
    return rows


def write_rollout(folder, rollout, samples):
    save({"rollout_id": rollout, "samples": samples}, folder / "rollout_data" / f"{rollout}.pt")


def write_v2(folder, rollout, rows, steps=1):
    samples = [
        {key: value for key, value in row.items() if key not in ("position", "raw", "sample_indices")}
        | {"sample_index": row["sample_indices"], "rollout_position": row["position"], "local_raw_reward": row["raw"]}
        for row in rows
    ]
    shards = [{"rank": 0, "data_parallel_rank": 0, "num_microbatches": [1] * steps}]
    document = {"format_version": 2, "rollout_id": rollout, "rank": 0, "samples": samples, "dp_shards": shards}
    save(document | {"raw_reward": [row["raw"] for row in rows]}, folder / "train_data" / f"{rollout}.pt")


def write_v1(folder, rollout, rows, dp=2, tp=1, cp=1, pp=1, miles=False):
    """Ranks count through tensor, context, data and pipeline parallelism, as Megatron's do."""
    for rank in range(tp * cp * dp * pp):
        cp_rank, dp_rank, stage = rank // tp % cp, rank // (tp * cp) % dp, rank // (tp * cp * dp)
        own = [_sliced(row, cp_rank, cp) for row in rows[dp_rank::dp][::-1]]
        late = ("advantages", "log_probs", "ref_log_probs") if stage < pp - 1 else ()
        data = {key: [row[key] for row in own] for key in own[0] if key not in ("position", "raw", *late)}
        data["raw_reward"] = [row["raw"] for row in rows]
        extra = {"cp_rank": cp_rank, "cp_size": cp, "qkv_format": "thd"} if miles else {}
        document = {"rollout_id": rollout, "rank": rank, "rollout_data": data, **extra}
        save(document, folder / "train_data" / f"{rollout}_{rank}.pt")


def _sliced(row, rank, size):
    if size == 1:
        return row
    total, length = row["total_lengths"], row["response_lengths"]
    chunks = torch.arange(-(-total // (2 * size)) * 2 * size).chunk(2 * size)
    offsets = torch.cat([chunks[rank], chunks[-1 - rank]]) + 1 - (total - length)
    offsets = offsets[(offsets >= 0) & (offsets < length)]
    return row | {key: row[key][offsets] for key in PER_TOKEN if key in row}


def write_run(folder, rollouts=range(3), rewards=MIXED, train=write_v2, norm=0.5, **drawing):
    for rollout in rollouts:
        samples = draw(rollout, rewards, **drawing)
        write_rollout(folder, rollout, samples)
        if train:
            train(folder, rollout, convert(samples))
        if norm is not None:
            save(norm, folder / f"grad-actor-{rollout}-0.pt")
    return folder


def write_verl(folder, step, rewards=MIXED, prompts=None, seed=0):
    rows = [
        {"input": f"question {prompt}", "output": f"é\u2028{seed} {at}", "gts": "4", "score": score, "step": step}
        for prompt, group in zip(prompts or range(10 * step, 10 * step + len(rewards)), rewards, strict=True)
        for at, score in enumerate(group)
    ]
    random.Random(folder.name).shuffle(rows)  # as load balancing does
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{step}.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return folder / f"{step}.jsonl"


def train_states(steps=3, lr=1e-3, silent_after=99, lose_at=None, seed=0):
    """A real AdamW's state after each step."""
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(6, 10, generator=generator).requires_grad_() for name in ("up", "down", "head")}
    optimizer, states = torch.optim.AdamW(weights.values(), lr=lr, weight_decay=0.1), []
    generator.manual_seed(seed + 1)
    for step in range(steps):
        if step == lose_at:
            optimizer.state.clear()
        for weight in weights.values():
            weight.grad = torch.randn(6, 10, generator=generator) * (step < silent_after)
        optimizer.step()
        states.append(
            copy.deepcopy({name: {"weight": w.detach(), **optimizer.state[w]} for name, w in weights.items()})
        )
    return states


def write_megatron(folder, rollout, state, adam=True, axis=None):
    tensors = {f"decoder.layers.{name}.weight": own["weight"].bfloat16() for name, own in state.items()}
    for slot, key in {"fp32_param": "weight", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}.items() if adam else ():
        tensors |= {f"optimizer.state.{slot}.decoder.layers.{name}.weight": own[key] for name, own in state.items()}
    path = folder / f"iter_{rollout:07}"
    write_dcp(tensors, path, None if axis is None else _Halving(axis))
    save({"args": random.Random()}, path / "common.pt")
    save({"sample_offset": 3}, folder / "rollout" / f"global_dataset_state_dict_{rollout}.pt")
    return path


def write_fsdp(folder, rollout, state, lr=1e-3):
    path = folder / f"iter_{rollout + 1:07}"
    write_dcp({"model_state": {"model": {name: own["weight"] for name, own in state.items()}}}, path / "model")
    slots = {name: {key: value for key, value in own.items() if key != "weight"} for name, own in state.items()}
    write_dcp({"optim_state": {"optim": {"state": slots, "param_groups": [{"lr": lr}]}}}, path / "optimizer")
    save({"python": random.Random()}, path / "rng.pt")
    return path


def write_dcp(state, path, planner=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=path, planner=planner, no_dist=True)


class _Halving(dcp.DefaultSavePlanner):
    """Saves each tensor as two ranks would."""

    def __init__(self, axis):
        super().__init__()
        self.axis, self.halves = axis, {}

    def create_local_plan(self):
        items = []
        for name, tensor in self.state_dict.items():
            for number, half in enumerate(tensor.chunk(2, self.axis)):
                offsets = torch.Size(number * half.shape[axis] * (axis == self.axis) for axis in range(2))
                self.halves[name, offsets] = half.clone()
                chunk, properties = ChunkStorageMetadata(offsets, half.shape), TensorProperties(tensor.dtype)
                data = TensorWriteData(chunk, properties, tensor.shape)
                items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items, planner_data={})

    def resolve_data(self, item):
        return self.halves[item.index.fqn, item.index.offset]
