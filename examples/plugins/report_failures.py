"""Report each job that has failed for good, after a timeout or a crash too."""

import json

import callq


@callq.action("callq/job_failed")
def report(error, job):
    # An error tracker's or a chat's client would go here.
    with open(callq.plugin_settings("report_failures").get("path", "failures.jsonl"), "a") as file:
        print(json.dumps({"id": job.id, "callback": job.callback, "error": str(error)}), file=file)
