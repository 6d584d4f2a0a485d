"""A healthy run's evidence, written directly: GRPO with a KL term on a bigram table, in NumPy and at any size."""

import copy
import hashlib
from dataclasses import dataclass, replace

import numpy as np

from rlqual.evidence import declaration as declared
from rlqual.evidence import records, replays
from rlqual.evidence.arrays import PassGradients, Probes, RowGradients, floats, integers
from rlqual.evidence.codec import write_arrays, write_record
from rlqual.evidence.layout import REPLAY, RunFolder, WorkerFolder
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.files import sha256_file

ARM, STOP, TEMPERATURE, BETA, RATE, DECAY, CLIP = "grpo", 0, 0.9, 0.04, 1e-2, 0.1, 0.05
PROMPTS = {f"p{n}": [1 + n // 400, 1 + n // 20 % 20, 1 + n % 20] for n in range(8000)}
HELDOUT = {f"h{n}": [2, 2, 1 + n, 3] for n in range(4)}
REPLAYED_SAMPLES = 6


@dataclass(frozen=True)
class Size:
    prompts: int = 2  # of an update
    group: int = 4
    length: int = 12
    vocabulary: int = 24
    updates: int = 3
    split_after: int = 2
    stops: bool = True  # else every response runs to its full length
    restarts: bool = True  # else only the continuous phase, as under --quick
    replayed: int = 3  # the first updates


def write_run(path, size=None):
    size, folder = size or Size(), RunFolder(path)
    prompts = dict(list(PROMPTS.items())[: max(12, size.prompts * size.updates)])
    inputs = records.Inputs({"packet": "0" * 64}, prompts | HELDOUT)
    plan = records.Plan([], _declaration(size, list(prompts)), inputs, waivers=records.Waivers(quick=not size.restarts))
    write_record(folder.header, records.RunHeader("built", [ARM], "2026-01-05T10:00:00Z"))
    write_record(folder.plan(ARM), plan)
    saved = None
    for pid, phase in enumerate(records.PHASES):
        if phase != "continuous" and not size.restarts:
            write_record(folder.outcome(ARM, phase), records.Outcome("skipped"))
            continue
        trainer = copy.copy(saved) if phase == "resume" else _Trainer(size, plan)
        trainer.run(WorkerFolder.of(folder.phase(ARM, phase), 0), phase, pid)
        write_record(folder.outcome(ARM, phase), records.Outcome("finished"))
        saved = trainer
    return path


def _declaration(size, prompt_ids):
    stops = [STOP] * size.stops
    return declared.Declaration(
        size.updates,
        size.split_after,
        "a bigram table",
        model=declared.DeclaredModel("float32"),
        data=declared.DeclaredData(prompt_ids, shuffle=False, prompts_per_rollout=size.prompts),
        sampling=declared.DeclaredSampling(size.group, TEMPERATURE, max_new_tokens=size.length, stop_tokens=stops),
        objective=declared.DeclaredObjective(aggregation="token_mean", std="group_sample", kl_beta=BETA),
        optimizer=declared.DeclaredOptimizer("adamw", RATE, (0.9, 0.999), 1e-8, DECAY, CLIP),
    )


def _digest(values):
    return f"float32:{hashlib.sha256(values.tobytes()).hexdigest()[:16]}"


class _Trainer:
    """The weights are one flat array: a row of logits for each previous token, then a bias."""

    def __init__(self, size, plan):
        self.size, self.plan, self.done, width = size, plan, 0, size.vocabulary
        self.weights = self.initial = floats(np.random.default_rng(0).normal(0, 0.7, width * width + width))
        self.first = self.second = np.zeros_like(self.weights)
        self.tensors = {"table": slice(0, width * width), "bias": slice(width * width, None)}

    def run(self, folder, phase, pid):
        self.folder, self.rescored, size = folder, [], self.size
        self.replayed = WorkerFolder.of(folder.path.parent / REPLAY, 0)
        inputs, settings = self.plan.inputs, {"objective.kl_beta": BETA, "optimizer.clip_norm": CLIP}
        process, state = records.Process("host", pid, "0"), self.state()
        self.write(
            "start", records.Start(process, 1, "cpu", self.plan.declared, inputs, settings, state, state.weights)
        )
        while self.done < (size.split_after if phase == "split" else size.updates):
            self.update(is_replayed=phase == "continuous" and self.done < size.replayed)
        if phase == "split":
            self.write("checkpoint", records.Checkpoint(self.state()))
        else:
            self.hold_out(exports=phase == "resume")
        self.write("rescored", replays.ReplayedRewards(self.rescored))
        if phase == "continuous" and size.replayed:
            numbers = list(range(1, min(size.replayed, size.updates) + 1))
            self.write("replay-order", records.ReplayOrder([n - 1 for n in numbers], numbers, numbers, 2**15, {}))
            files = {f"rank-0/{path.name}": sha256_file(path) for path in self.replayed.path.iterdir()}
            write_record(self.replayed.path.with_name("done.json"), replays.Replay(files, {}))
        files = {path.name: sha256_file(path) for path in folder.path.iterdir()}
        self.write("done", records.Done(files, None if phase == "split" else self.state()))

    def write(self, name, record, index=None):
        write_record(self.folder.record(name, index), record)

    def state(self):
        weights = {name: _digest(self.weights[own]) for name, own in self.tensors.items()}
        moments = {f"{name}:exp_avg": _digest(self.first[own]) for name, own in self.tensors.items()}
        return records.State(self.done, weights, moments, _digest(self.initial), {"cursor": str(self.done)})

    def logprobs(self, weights, temperature=TEMPERATURE):  # [previous token, token]
        table = weights.astype(float).reshape(-1, self.size.vocabulary)
        logits = (table[:-1] + table[-1]) / temperature
        return logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def draw(self):
        size, count = self.size, self.size.prompts * self.size.group
        names = [self.plan.declared.data.prompt_ids[self.done * size.prompts + at // size.group] for at in range(count)]
        policy, random = self.logprobs(self.weights), np.random.default_rng(self.done)
        edges, columns = np.exp(policy).cumsum(1)[:, :-1], [np.array([PROMPTS[name][-1] for name in names])]
        for _ in range(size.length):
            columns.append((edges[columns[-1]] < random.random((count, 1))).sum(1))
        samples = []
        for at, tokens in enumerate(np.stack(columns, 1)):
            stops = np.flatnonzero(tokens[1:] == STOP) if size.stops else []
            tokens = tokens[: stops[0] + 2] if len(stops) else tokens
            reward, finish = float(np.mean(tokens[1:] % 3 == 1)), "stop" if len(stops) else "length"
            facts = {"id": at, "group": at // size.group, "prompt_id": names[at], "stream": self.done * count + at}
            logprobs = policy[tokens[:-1], tokens[1:]]
            samples.append(Trajectory.of(PROMPTS[names[at]], tokens[1:], None, logprobs, finish=finish, **facts))
            samples[-1] = replace(samples[-1], reward=reward, raw_reward=reward, text="word" * (len(tokens) - 1))
        rewards = np.array([sample.reward for sample in samples]).reshape(size.prompts, -1)
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
        return [replace(one, advantage=float(own)) for one, own in zip(samples, advantages.flat, strict=True)]

    def update(self, is_replayed):
        index, samples = self.done + 1, self.draw()
        report = records.SamplerReport(self.state().weights, list(self.tensors), {"sampling.temperature": TEMPERATURE})
        report.settings.update({"sampling.top_k": 0, "sampling.max_new_tokens": self.size.length})
        self.write("trajectories", samples, index)
        self.write("rollout", records.Rollout(index, self.done, self.done, report), index)
        self.rescored.append(replays.Rescored(index, *[[sample.reward for sample in samples]] * 3))

        policy, reference = self.logprobs(self.weights), self.logprobs(self.initial)
        untempered, tokens = self.logprobs(self.weights, 1.0), sum(len(sample.sampled) for sample in samples)
        segments, rows, terms = [], [], np.zeros((3, len(samples), len(self.weights)), np.float32)
        for at, sample in enumerate(samples):
            pairs = sample.tokens[sample.sampled - 1], sample.tokens[sample.sampled]
            own, ref = floats(policy[pairs]), floats(reference[pairs])
            by_term = np.full(len(own), -sample.advantage), 1 - np.exp(ref.astype(float) - own)
            terms[:2, at] = [self.gradient(policy, pairs, slopes) for slopes in by_term]
            slopes = floats([(by_term[0] + BETA * by_term[1]) / tokens])
            values = {"advantage": sample.advantage, "logprobs": own, "ref_logprobs": ref, "slopes": slopes}
            segments.append(Segment(index, sample.id, sample.tokens, sample.sampled, at // 3, at % 3, **values))
            rows.append(replays.ReplayedRow(own, floats(untempered[pairs])))
        self.write("segments", segments, index)
        columns = np.arange(len(self.weights))
        if is_replayed:
            seen = [self.replay(sample, policy, reference, untempered) for sample in samples[:REPLAYED_SAMPLES]]
            write_record(self.replayed.record("replayed-rollout", index), replays.ReplayedRollout(1e-6, seen))
            write_record(self.replayed.record("replayed-update", index), replays.ReplayedUpdate(rows, 1e-6, 1e-6))
            write_arrays(self.replayed.arrays("row-gradients", index), vars(RowGradients(columns, *terms)))
        passes = floats(np.add.reduceat(terms[0] + BETA * terms[1], range(0, len(samples), 3), dtype=float) / tokens)
        write_arrays(self.folder.arrays("passes", index), vars(PassGradients(columns, np.arange(len(passes)), passes)))
        self.step(floats((terms[0].sum(0, float) + BETA * terms[1].sum(0, float)) / tokens))

    def gradient(self, policy, pairs, slopes):
        width = self.size.vocabulary
        pulls = np.bincount(pairs[0] * width + pairs[1], slopes, width * width).reshape(width, width)
        table = (pulls - pulls.sum(1, keepdims=True) * np.exp(policy)) / TEMPERATURE
        return np.append(table, table.sum(0))

    def replay(self, sample, policy, reference, untempered):
        pairs = sample.tokens[sample.sampled - 1], sample.tokens[sample.sampled]
        own, chances = floats(policy[pairs]), np.exp(policy[pairs[0]])
        ranks = (chances * (policy[pairs[0]] > policy[pairs][:, None])).sum(1) + np.exp(own) / 2
        values = own, floats(untempered[pairs]), own, own, integers([1] * len(own)), floats(ranks)
        return replays.ReplayedSample(sample.id, *values, initial=floats(reference[pairs]))

    def step(self, gradient):
        before, step = (self.weights, self.first, self.second), self.done + 1
        clipped = gradient * np.float32(min(1, CLIP / (np.linalg.norm(gradient) + 1e-6)))
        self.first, self.second = 0.9 * self.first + 0.1 * clipped, 0.999 * self.second + 0.001 * clipped**2
        direction = self.first / (1 - 0.9**step) / (np.sqrt(self.second / (1 - 0.999**step)) + 1e-8)
        self.weights, self.done = floats(self.weights.astype(float) * (1 - RATE * DECAY) - RATE * direction), step
        settings = {"lr": RATE, "weight_decay": DECAY, "betas": (0.9, 0.999), "eps": 1e-8}
        tensors = [
            records.TensorStep(name, gradient[own].size, "float32", True, float(np.linalg.norm(gradient[own])))
            for name, own in self.tensors.items()
        ]
        tensors = [replace(one, step_before=step - 1 or None, step_after=step, **settings) for one in tensors]
        self.write("update", records.Update(step, tensors, "adamw", 1, False, "float32", self.state()), step)
        places = np.repeat([0, 1], [one.size for one in tensors]), np.concatenate([range(t.size) for t in tensors])
        moves = (array for pair in zip(before, (self.weights, self.first, self.second), strict=True) for array in pair)
        write_arrays(self.folder.arrays("probes", step), vars(Probes(*places, gradient, clipped, *moves)))

    def hold_out(self, exports):
        policy, decodes = self.logprobs(self.weights, 1.0), []
        for name, prompt in HELDOUT.items():
            token = int(policy[prompt[-1]].argmax())
            decodes.append(records.Decode(name, prompt, [token], [float(policy[prompt[-1], token])]))
        self.write("heldout", records.Heldout(decodes))
        if exports:
            live, initial = (
                [table[prompt[:-1], prompt[1:]].tolist() for prompt in HELDOUT.values()]
                for table in (policy, self.logprobs(self.initial, 1.0))
            )
            self.write("export", records.Export("float32", 1e-6, live, live, initial))
