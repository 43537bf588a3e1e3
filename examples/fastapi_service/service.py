"""A service that answers at once, and lets its caller poll for progress. In this folder:

export CALLQ_WEB_TOKEN=$(openssl rand -hex 24)
callq process &
uvicorn service:app
curl -X POST 'http://127.0.0.1:8000/reports?below=2000000'

Poll the address in the answer. The dashboard is at http://127.0.0.1:8000/queue/.
"""

from typing import Annotated

import reports
from fastapi import FastAPI, HTTPException, Query, Request

import callq
from callq.web import create_app

app = FastAPI()
app.mount("/queue", create_app())


@app.post("/reports", status_code=202)
async def start_report(request: Request, below: Annotated[int, Query(ge=2, le=10_000_000)]) -> dict[str, str]:
    handle = await callq.apush(callq.call(reports.count_primes, below), queue="reports")
    return {"id": handle.id, "poll": str(request.url_for("report", job_id=handle.id))}


@app.get("/reports/{job_id}")
async def report(job_id: str) -> dict[str, object]:
    handle = callq.get(job_id)
    try:
        info = await handle.ainfo()
    except callq.JobNotFound:
        info = None
    # The store may hold other jobs, whose results are not this endpoint's to give out.
    if info is None or info.queue != "reports":
        raise HTTPException(404, "There is no such report.")
    return {
        "state": info.state,
        "progress": info.progress._asdict() if info.progress else None,
        "result": await handle if info.state == "done" else None,
    }
