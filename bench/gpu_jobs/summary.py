"""The table that `bench/gpu` prints last."""

from collections.abc import Sequence

from bench.gpu_jobs.catalog import is_gcomp
from bench.gpu_jobs.scheduler import Record
from bench.tables import format_three_digits

_HEADER = ("Subject", "Workload", "ms", "Kernel ms", "Launches", "Fastest peer", "Wall", "Kernels", "Memory")


def is_failure(record: Record) -> bool:
    return record["type"] == "error" or (record["type"] == "check" and not record["passed"])


def format_summary(records: Sequence[Record], unfinished_jobs: Sequence[str]) -> str:
    """A ratio is the best peer's value over gcomp's. A job that failed a check takes part in no ratio."""
    failures = list(filter(is_failure, records))
    wrong_jobs = {_get_job_name(record) for record in failures if record["type"] == "check"}
    timings = [r for r in records if r["type"] == "timing" and _get_job_name(r) not in wrong_jobs]
    rows = [_format_row(record, timings) for record in timings if is_gcomp(record["library"])]
    rows = [list(_HEADER), *sorted(rows, key=lambda row: row[0])]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [f"FAILED {_get_job_name(r)} {r['workload']}: {_describe_failure(r)}" for r in failures]
    if unfinished_jobs:
        lines.append(f"{len(unfinished_jobs)} jobs did not finish, first: {', '.join(unfinished_jobs[:6])}")
    lines += {record["machine"] for record in records if "machine" in record}
    return "\n".join(lines + ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows])


def _get_job_name(record: Record) -> str:
    return f"{record['subject']}/{record['library']}"


def _describe_failure(record: Record) -> str:
    if record["type"] == "check":
        return f"relative errors {', '.join(f'{error:.1e}' for error in record['relative_errors'])}"
    return record["error"].strip().splitlines()[-1][:160]


def _format_row(record: Record, timings: Sequence[Record]) -> list[str]:
    peers = [
        peer
        for peer in timings
        if not is_gcomp(peer["library"]) and all(peer[key] == record[key] for key in ("subject", "workload"))
    ]

    def format_ratio(key: str) -> str:
        values = [peer[key] for peer in peers if peer.get(key)]
        return f"{format_three_digits(min(values) / record[key])}x" if values and record.get(key) else ""

    settings = (record["library"].removeprefix("gcomp").removeprefix("-"), record["variant"])
    return [
        record["subject"],
        ", ".join(filter(None, (record["workload"], *settings))),
        format_three_digits(record["wall_ms"]),
        format_three_digits(record["kernel_ms"]) if "kernel_ms" in record else "",
        str(record.get("launch_count", "")),
        min(peers, key=lambda peer: peer["wall_ms"])["library"] if peers else "",
        *map(format_ratio, ("wall_ms", "kernel_ms", "peak_mib")),
    ]
