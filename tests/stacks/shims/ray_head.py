"""A one-node Ray cluster on loopback, with two logical GPUs. It prints its address, and ends with its input."""

import json
import sys

import ray

context = ray.init(
    "local", num_cpus=16, num_gpus=2, include_dashboard=False, object_store_memory=10**8, _temp_dir=sys.argv[1]
)
print(context.address_info["gcs_address"], flush=True)
for _ in sys.stdin:  # each line asks for the actors that are alive
    actors = ray._private.state.actors().values()
    print(json.dumps([actor["ActorClassName"] for actor in actors if actor["State"] != "DEAD"]), flush=True)
