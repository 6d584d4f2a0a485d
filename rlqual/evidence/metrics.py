"""The usual training curves, from evidence."""

from statistics import fmean

from rlqual.evidence.views import PhaseEvidence, Timeline


def step_metrics(phase: PhaseEvidence, earlier: PhaseEvidence | None = None) -> dict[int, dict[str, float]]:
    """By update. A resumed phase may train on rollouts that the `earlier` phase drew."""
    timeline = Timeline([earlier, phase] if earlier else [phase])
    metrics = {}
    for step in phase.steps:
        samples = [sample for sample in map(timeline.sample_of, step.segments) if sample]
        rewards = [sample.reward for sample in samples if sample.reward is not None]
        values = {
            "reward": sum(rewards) / len(rewards) if rewards else None,
            "response_length": fmean(len(sample.completion) for sample in samples) if samples else None,
            "truncated": fmean(sample.finish == "length" for sample in samples) if samples else None,
            "grad_norm": step.gradient_norm,
            "lr": next((tensor.lr for tensor in step.shares[0].tensors if tensor.lr is not None), None),
            "seconds": step.shares[0].seconds,
        }
        metrics[step.index] = {name: value for name, value in values.items() if value is not None}
    return metrics
