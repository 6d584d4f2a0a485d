"""Run folders with only the phase that graddiff reads, trained in this process."""

import dataclasses

from rlqual.evidence.codec import to_json, write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import RunHeader
from rlqual.graddiff.comparison import compare_runs
from rlqual.trainer.losses import token_weights
from rlqual.trainer.parts import Parts
from tests.trainer.support import tiny_arm, train

TRAINING = {"split_after": 1, "prompts_per_update": 2, "micro_batch": 5}


def train_arm(path, parts=None, training=None, replay=False, updates=1, **sections):
    arm = tiny_arm(training=TRAINING | {"replay": replay, "updates": updates} | (training or {}), **sections)
    write_record(RunFolder(path).header, RunHeader("test", ["arm"], "", {"arms": {"arm": to_json(arm)}}))
    train(path, arm, ["continuous"], parts and f"{__name__}:{parts}")
    return path


def pair_of(one, other):
    (pair,) = compare_runs([one, other]).pairs
    return pair


def per_sample():
    """The per-token flag never reaches the loss."""

    def weigh(worker, counts):
        return token_weights(counts, dataclasses.replace(worker.objective, aggregation="sample_mean"))

    return dataclasses.replace(Parts(), token_weights=weigh)


def halved():
    return dataclasses.replace(
        Parts(), token_weights=lambda w, counts: [x / 2 for x in token_weights(counts, w.objective)]
    )


def by_position():
    return dataclasses.replace(Parts(), token_weights=lambda _, counts: [1 / (9 + count.sample) for count in counts])


def other_weights():
    def load(arm, folder):
        model = Parts().load_policy(arm, folder)
        next(model.parameters()).data[0, 0] += 1
        return model

    return dataclasses.replace(Parts(), load_policy=load)
