"""The machine and the processes that a job runs on."""
