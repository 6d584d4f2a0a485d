"""The evidence of a job whose training workers the check cannot look into: all that passes through the driver."""

import sys
import time
from typing import Any

from rlqual.adapters.verl.rewards import Rewards
from rlqual.adapters.verl.rollouts import StepSamples
from rlqual.capture.pace import Pace
from rlqual.capture.readback import this_process
from rlqual.capture.reward_probes import probe_rewards
from rlqual.capture.rewards import replay_rewards
from rlqual.capture.script_phase import Data, as_the_user_asks, wait_for_the_end
from rlqual.capture.session import Session
from rlqual.capture.start import StartRecord
from rlqual.evidence import records
from rlqual.evidence.codec import write_record
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.layout import WorkerFolder
from rlqual.evidence.trajectories import Trajectory
from rlqual.files import package_versions, sha256_file


class Outside:
    """Has the methods of `Learner`. A step counts as one update."""

    def __init__(self, session: Session) -> None:
        self._session, self._folder = session, WorkerFolder.of(session.folder(), 0)
        self._samples: dict[int, list[Trajectory]] = {}

    def begin(self, declared: Declaration, data: Data, rewards: Rewards, config_sha256: str) -> None:
        inputs = records.Inputs({"configuration": config_sha256, "data": data.sha256 or ""})
        self._start = StartRecord(
            self._folder.record("start"), as_the_user_asks(declared, self._session.options), inputs
        )
        self._rewards, self._pace = rewards, Pace(self._session, declared, self._session.say)

    def ready(self, updates_done: int) -> None:
        unseen = {"settings": {}, "fingerprints": {}, "state": records.State(updates_done, {}, {}, None, {})}
        stack = {"device": "unseen", "python": sys.executable, "packages": package_versions()}
        self._start.save(process=this_process(), world_size=1, **stack, **unseen)
        self._began = time.monotonic()

    def rollout(self, index: int, step: StepSamples, *_: Any) -> None:
        self._samples[index] = step.samples
        self._rewards.keys |= {(index, sample): key for sample, key in step.keys.items()}
        self._start.add_rows(sample.prompt_id for sample in step.samples)
        self._start.add_notes([note for note in step.notes if note not in self._start.declared.notes][:3])
        if step.unscored:
            self._start.add_absent("reward-replay", step.unscored)
        first, *later = [records.SamplerReport(settings=own) for own in step.settings or [{}]]
        first.later.extend(later)
        write_record(self._folder.record("trajectories", index), step.samples)
        write_record(self._folder.record("rollout", index), records.Rollout(index, index - 1, index - 1, first))
        write_record(self._folder.record("segments", index), step.segments)
        write_record(self._folder.record("update", index), records.Update(index, []))
        self._pace.tell(index, time.monotonic() - self._began)

    def finish(self) -> None:
        declared = self._start.declared
        if not (declared.reward.random or "reward-replay" in declared.absent):
            write_record(self._folder.record("rescored"), replay_rewards(self._rewards, self._samples))
            if self._session.phase == "continuous":
                probes = probe_rewards(self._rewards, self._samples, declared.sampling.stop_tokens or [])
                write_record(self._folder.record("reward-probes"), probes)
        files = {path.name: sha256_file(path) for path in sorted(self._folder.path.glob("[a-z]*"))}
        write_record(self._folder.record("done"), records.Done(files))
        wait_for_the_end(self._session)
