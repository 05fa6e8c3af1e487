# A schedule on a Prefect work pool. Lesionflow must be installed where the worker runs.
#   prefect work-pool create lesionflow --type process
#   prefect deploy --all --prefect-file deployments/prefect.yaml
#   prefect worker start --pool lesionflow
name: lesionflow

# The flow comes from the installed package, so there is no code to pull.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /data/lesionflow

deployments:
  - name: nightly
    entrypoint: lesion_flows.scheduled.keep_up_to_date
    parameters:
      # Make it first with `lesion run`. Add `workers`, `scheduler` or `cluster` as needed.
      workspace: /data/lesionflow/workspace
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool:
      name: lesionflow
      job_variables:
        env:
          # Prefect reads these before it imports the flow.
          DO_NOT_TRACK: "1"
          PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
