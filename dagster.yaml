# The instance settings of `rlqual ui`, which copies this file into a new Dagster home and keeps edits made there.
telemetry:
  enabled: false
nux:
  enabled: false

# One training phase at a time in each pool, over all runs. `packet`, `gates` and `receipt` are in no pool.
concurrency:
  runs:
    max_concurrent_runs: 4
  pools:
    granularity: op
    default_limit: 1

# A run that is killed must not keep its place in a pool.
run_monitoring:
  enabled: true
  poll_interval_seconds: 30
  free_slots_after_run_end_seconds: 30
  start_timeout_seconds: 600

# Only the log of idle ticks expires. Runs, materializations and checks stay.
retention:
  sensor:
    purge_after_days:
      skipped: 7
