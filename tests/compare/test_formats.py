import bz2
import gzip
import hashlib
import io
import json
import lzma
import math
import os
import pickle
import pprint
import re
import zipfile
from argparse import Namespace
from http import HTTPMethod

import pytest
import yaml

from rlqual.errors import InputError
from rlqual.launchlogs import Origin, read_log
from tests.compare import logs
from tests.compare.logs import content, flat, forwarded, only_launch, save, values


@pytest.mark.parametrize(
    ("lines", "framework", "config"),
    [
        (logs.verl(), "verl", logs.VERL),
        (logs.skyrl(), "skyrl", logs.SKYRL),
        (logs.slime(), "slime", logs.SLIME),
        (logs.slime(stamp="2026-01-05 10:02:00.271 actor_rank0"), "miles", logs.SLIME),
        (logs.slime(logs.SLIME | {"vllm_port": 1}), "vime", logs.SLIME | {"vllm_port": 1}),
        (logs.nemo(), "nemo-rl", logs.NEMO),
        (logs.nemo(pretty=True), "nemo-rl", logs.NEMO),
        (logs.wandb(), "trl", logs.TRL),
        (logs.wandb(logs.VERL), "verl", logs.VERL),
        (logs.wandb({"depth": 3}), "wandb", {"depth": 3}),
        (yaml.dump(logs.NEMO).split("\n"), "nemo-rl", logs.NEMO),
        ([repr(logs.VERL)], "verl", logs.VERL),
        (pprint.pformat(dict(reversed(logs.VERL.items())), sort_dicts=False).split("\n"), "verl", logs.VERL),
        ([" " + line.strip() for line in pprint.pformat(logs.VERL).split("\n")], "verl", logs.VERL),
    ],
)
def test_a_config_is_recognised_and_read_in_full(tmp_path, lines, framework, config):
    launch = only_launch(tmp_path, lines)
    assert (launch.framework, launch.damage, launch.whole) == (framework, [], True)
    assert json.dumps(values(launch), sort_keys=True) == json.dumps(flat(config), sort_keys=True)


@pytest.mark.parametrize("name", ["verl", "skyrl", "nemo", "state"])
def test_steps_are_read(tmp_path, name):
    steps = only_launch(tmp_path, logs.EVERY_FORMAT[name]).steps
    assert [(step.number, *step.values) for step in steps] == logs.CURVE


def test_slimes_rollouts_join_its_steps_only_where_they_count_alike(tmp_path):
    apart = only_launch(tmp_path, logs.slime())
    assert next(iter(apart.steps)).metrics == {"train/grad_norm": 0.5}
    assert next(iter(apart.rollouts)).metrics == {"rollout/raw_reward": 0.25}
    alike = only_launch(tmp_path, logs.slime(logs.SLIME | {"global_batch_size": 128}))
    assert [(step.number, *step.values[::-1]) for step in alike.steps] == logs.CURVE
    assert not alike.rollouts


def test_slimes_steps_without_their_heading(tmp_path):
    bare = [re.sub(r"\[.*? - ", "", line) for line in logs.slime()]
    assert content(only_launch(tmp_path, [*bare, "step 9: {'a': 1}"])) == content(only_launch(tmp_path, logs.slime()))


def test_verl_steps_in_every_spelling(tmp_path):
    text = """\
("Initial validation metrics: {'val/gsm8k/mean@1': "
 '0.25}')
step:0 - val-core/a-b/mean@1:0.250
step:1 - actor/lr(1e-4):0.010 - actor/kl:np.float64(-1e-05) - val/a:b/acc:np.int64(2) - actor/grad_norm:inf
step:1 - actor/x:tensor(0.5000, device='cuda:0') - actor/name:text - actor/y:3.000WARNING more
the model says step:2 - add:3"""
    launch = only_launch(tmp_path, logs.verl(curve=[]) + forwarded("TaskRunner", 100, text))
    assert launch.initial_validation == {"val/gsm8k/mean@1": 0.25}
    first = {"actor/lr(1e-4)": 0.01, "actor/kl": -1e-05, "val/a:b/acc": 2, "actor/grad_norm": math.inf}
    assert [(step.number, step.metrics) for step in launch.steps] == [
        (0, {"val-core/a-b/mean@1": 0.25}),
        (1, first | {"actor/x": 0.5, "actor/y": 3}),
    ]


def test_verls_file_logger(tmp_path):
    rows = [json.dumps({"step": n, "data": {"actor/grad_norm": norm, "name": "x"}}) for n, norm, _ in logs.CURVE]
    log = read_log(save(tmp_path, "\n".join(rows).encode()[:-9]))
    assert [step.values for step in log.launches[0].steps] == [(0.5,), (0.75,)]
    assert "line 3 is cut off" in log.notes[0]


def test_trls_console_numbers_its_entries_and_ends_with_its_summary(tmp_path):
    entry = " 50%|#  | 1/2 [00:01<00:01,  1.0it/s]\r   \r{'loss': '0.5', 'grad_norm': 'nan', 'learning_rate': '1e-06'}"
    first, second = read_log(save(tmp_path, [entry, entry, "{'train_runtime': '2'}", entry])).launches
    assert [[step.number for step in launch.steps] for launch in (first, second)] == [[1, 2], [1]]
    assert repr(next(iter(first.steps)).values) == "(0.5, nan, 1e-06)"


def test_a_pasted_command_declares_values(tmp_path):
    launch = only_launch(tmp_path, logs.COMMAND)
    assert (launch.framework, launch.source, launch.whole) == ("verl", "command", False)
    assert {key: s.value for key, s in launch.config.items() if s.origin is Origin.DECLARED} == {
        "data.train_batch_size": 16,
        "data.truncation": "error",
        "actor_rollout_ref.actor.optim.lr": 1e-6,
        "trainer.val_before_train": True,
        "trainer.logger": ["console", "wandb"],
        "trainer.tags": ["a b", 1],
        "data.cache": None,
    }
    unknown = [key for key, setting in launch.config.items() if setting.origin is Origin.UNKNOWN]
    assert unknown == ["actor_rollout_ref.model.path", "data.val_batch_size"]
    assert launch.config["data.train_batch_size"].line == 9


def test_a_wrapper_its_trace_and_the_printed_config_are_one_launch(tmp_path):
    wrapper = "bash run.sh actor_rollout_ref.model.path=$path"
    trace = "+ python3 -m verl.trainer.main_ppo data.train_batch_size=4 'trainer.logger=[console]'"
    assert values(only_launch(tmp_path, [wrapper, "", trace])) == {
        "data.train_batch_size": 4,
        "trainer.logger": ["console"],
    }
    assert values(only_launch(tmp_path, [wrapper, "", trace, *logs.verl()])) == flat(logs.VERL)
    with_steps = only_launch(tmp_path, [trace, *logs.verl()[-3:]])
    assert (with_steps.source, with_steps.pid, len(list(with_steps.steps))) == ("command", 100, 3)
    assert len(read_log(save(tmp_path, [trace, logs.BANNER, trace, *logs.verl()])).launches) == 2


def test_other_commands(tmp_path):
    flags = only_launch(tmp_path, ["+ ray job submit -- python3 train.py --rollout-batch-size 32 --colocate --lr=1e-6"])
    assert (flags.framework, values(flags)) == ("slime", {"rollout_batch_size": 32, "colocate": True, "lr": 1e-6})
    failure = "Error executing job with overrides: ['actor_rollout_ref.rollout.n=5']"
    assert values(only_launch(tmp_path, [failure])) == {"actor_rollout_ref.rollout.n": 5}
    assert values(only_launch(tmp_path, [*logs.verl(), failure])) == flat(logs.VERL)
    assert only_launch(tmp_path, [*logs.verl()[:30], failure]).source == "printed"
    said_by_a_model = forwarded("TaskRunner", 100, "python3 -m verl.trainer.main_ppo data.seed=1")
    assert only_launch(tmp_path, logs.verl() + said_by_a_model).source == "printed"


def test_a_warning_from_the_same_process_inside_a_config_is_no_setting(tmp_path):
    warning = "/lib/x.py:8: RuntimeWarning: Failed to read:\n  warnings.warn(\nWARNING: careful"
    for lines, name, pid in ((logs.verl(), "TaskRunner", 100), (logs.skyrl(), "skyrl_entrypoint", 200)):
        for at in (2, 6, 21, 25):
            noisy = lines[:at] + forwarded(name, pid, warning) + lines[at:]
            assert content(only_launch(tmp_path, noisy)) == content(only_launch(tmp_path, lines))


def test_a_writer_is_its_address_and_its_pid(tmp_path):
    lines = [*logs.verl(), "(TaskRunner pid=100, ip=192.0.2.7) step:9 - actor/grad_norm:1.0"]
    assert [len(list(launch.steps)) for launch in read_log(save(tmp_path, lines)).launches] == [3, 1]


@pytest.mark.parametrize("name", logs.EVERY_FORMAT)
@pytest.mark.parametrize("form", ["utf-8-sig", "utf-16", "utf-16-be", "gzip", "two gzip members"])
def test_encodings_and_gzip_change_nothing(tmp_path, name, form):
    text = "".join(f"{line}\r\n" for line in logs.EVERY_FORMAT[name])
    parts = [text] if form == "gzip" else [text[:100], text[100:]]
    stored = b"".join(gzip.compress(part.encode()) for part in parts) if "gzip" in form else text.encode(form)
    log = read_log(save(tmp_path, stored))
    assert log.sha256 == hashlib.sha256(stored).hexdigest()
    assert content(log.launches[0]) == content(only_launch(tmp_path, logs.EVERY_FORMAT[name]))


@pytest.mark.parametrize("name", logs.EVERY_FORMAT)
def test_a_markdown_fence_and_bare_cr_line_ends_change_nothing(tmp_path, name):
    lines = logs.EVERY_FORMAT[name]
    for other in (["```text", *lines, "```"], "".join(f"{line}\r" for line in lines).encode()):
        assert content(only_launch(tmp_path, other)) == content(only_launch(tmp_path, lines))


def test_a_broken_gzip_is_read_as_far_as_it_goes(tmp_path):
    lines = logs.verl(curve=[(n, n / 7, n / 9) for n in range(500)])
    zipped = gzip.compress(save(tmp_path, lines).read_bytes())
    for stored, word in ((zipped[:-900], "cut off"), (zipped[:-6] + b"wrong!", "corrupt")):
        log = read_log(save(tmp_path, stored))
        assert word in log.notes[0]
        assert (values(log.launches[0]), log.size) == (flat(logs.VERL), len(stored))
        assert len(list(log.launches[0].steps)) > 300


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress])
def test_other_compressions_change_nothing(tmp_path, compress):
    plain = only_launch(tmp_path, logs.verl())
    assert content(only_launch(tmp_path, compress((tmp_path / "run.log").read_bytes()))) == content(plain)


def test_many_steps_go_to_disk_and_come_back(tmp_path):
    curve = [(n, n / 4, n / 8) for n in range(45_000)]  # over three blocks of the stream, too
    steps = list(only_launch(tmp_path, logs.verl(curve=curve)).steps)
    assert [(step.number, *step.values) for step in steps] == curve
    assert steps[-1].line == len(logs.verl(curve=[])) + len(curve)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("end", ["", "\n"])
def test_wandbs_config_as_json(tmp_path, indent, end):
    text = json.dumps({key: {"value": value} for key, value in (logs.VERL | {"_wandb": {}}).items()}, indent=indent)
    assert content(only_launch(tmp_path, (text + end).encode())) == content(
        only_launch(tmp_path, logs.wandb(logs.VERL))
    )
    assert not only_launch(tmp_path, text[: text.index("}", 900) + 1].encode()).whole


def test_hydras_references_are_followed_or_unknown(tmp_path):
    known = {"a": "${data.seed}", "b": "${oc.select:extra.a,7}"}
    unknown = {"c": "${oc.env:HOME}", "d": "${extra.d}", "e": ["${data.seed}"], "f": "${extra.c}", "g": "${nowhere}"}
    config = only_launch(tmp_path, yaml.dump(logs.VERL | {"extra": known | unknown}).split("\n")).config
    assert config["extra.a"] == config["extra.b"] == config["data.seed"]
    assert {key: s.value for key, s in config.items() if s.origin is Origin.UNKNOWN} == flat({"extra": unknown})


def torch_file(value):
    stored = io.BytesIO()
    with zipfile.ZipFile(stored, "w") as archive:
        archive.writestr("training_args/data.pkl", pickle.dumps(value, protocol=2))
    return stored.getvalue()


def test_a_trl_checkpoint_gives_its_arguments_and_its_steps(tmp_path):
    save(tmp_path, torch_file(Namespace(**logs.TRL, how=HTTPMethod.GET, more=Namespace(a=(1, 2)))), "training_args.bin")
    save(tmp_path, logs.trainer_state(), "trainer_state.json")
    (launch,) = logs.report([tmp_path])["launches"]
    assert launch["config"].items() >= (logs.TRL | {"more.a": [1, 2]}).items()
    assert "GET" in launch["config"]["how"]
    assert len(launch["steps"]) == 3


def test_nothing_is_evaluated(tmp_path):
    made = tmp_path / "made"

    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(made),)

    call = f"__import__('os').mkdir('{made}')"
    for lines in (
        [f"{{'actor_rollout_ref': {{'a': {call}, 'b': open('{made}', 'w')}}}}", f"step:1 - a/b:{call}"],
        [f"MasterConfig(a=exec({call!r}))"],
        logs.slime(logs.SLIME | {"hook": f"[{call}]"}),
        logs.skyrl(logs.SKYRL | {"hook": Folder()}),
        logs.wandb(logs.TRL | {"hook": Folder()}),
        [f"python -m verl.trainer.main_ppo data.a=$(mkdir {made}) data.b=`mkdir {made}`"],
        torch_file(Namespace(**logs.TRL, hook=Folder())),
    ):
        assert only_launch(tmp_path, lines).framework != "unknown"
        assert not made.exists()


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (b"", "is empty"),
        (b"Dear reader,\n", "holds no config"),
        (b"name: not a trainer\n", "holds no config"),
        (b"\x28\xb5\x2f\xfd...", "compressed stream is"),
        (torch_file([1]), "zip"),
        (b"{'actor_rollout_ref': {'a': 1}}\n" * 2001, "over 2,000 launches"),
    ],
    ids=range(6),
)
def test_what_is_no_log_is_refused_by_name(tmp_path, stored, message):
    with pytest.raises(InputError, match=rf"run\.log: .*{message}"):
        read_log(save(tmp_path, stored))


def test_a_log_that_ends_before_its_config_says_so(tmp_path):
    launch = only_launch(tmp_path, [logs.BANNER, "Killed"])
    assert (launch.framework, launch.source, launch.config) == ("unknown", "none", {})


def test_a_wrapped_list_may_hold_minus_infinity(tmp_path):
    bounds = ["a" * 70, float("-inf")]
    assert values(only_launch(tmp_path, logs.verl(logs.VERL | {"bounds": bounds})))["bounds"] == bounds


def test_a_blank_line_of_a_string_is_kept_where_another_writer_ends_it(tmp_path):
    lines = [f"{line}(raylet) spilled" if line.endswith(") ") else line for line in logs.skyrl()]
    assert values(only_launch(tmp_path, lines))["generator.prompt"] == logs.SKYRL["generator"]["prompt"]
