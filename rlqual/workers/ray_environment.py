"""The environment that keeps Ray to itself. Ray reads it when imported, so this module does not import Ray."""

import secrets
import site


def for_supervisor(environment: dict[str, str], *, embedded: bool) -> dict[str, str]:
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    if not embedded:
        return {**environment, **quiet}
    return {
        **{name: value for name, value in environment.items() if not name.startswith("RAY_")},
        **quiet,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: bind to loopback, and look for no other address
        "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # rank N takes GPU N
        "RAY_worker_niceness": "0",  # Ray lowers their priority, which starves them on a busy machine
        "PYTHONUSERBASE": site.getuserbase(),  # Ray starts under another HOME
    }
