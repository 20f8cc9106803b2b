"""What each command prints of its job's result."""

import json
from collections.abc import Callable, Sequence
from typing import Any

BOUND_PARTS = {"prior": "prior (L_T)", "diffusion": "diffusion (KL terms)", "decoder": "decoder (L_0)"}


def _show(report: dict[str, Any], as_json: bool, rows: dict[str, Any]) -> None:
    if as_json:
        print(json.dumps(report))
        return
    print(*_aligned([(name, str(value)) for name, value in rows.items()]), *report["notes"], sep="\n")


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def _inspect(settings: Any, report: dict[str, Any]) -> None:
    rows = {name: report[name] for name in ("num_images", "height", "width", "channels")}
    rows["mean"] = f"{report['mean']:.2f}"
    if settings.conditional:
        rows["classes"] = ", ".join(report["classes"])
    _show(report, settings.as_json, rows)


def _likelihood(settings: Any, report: dict[str, Any]) -> None:
    error = "" if report["standard_error"] is None else f" ± {report['standard_error']:.4f} (standard error)"
    rows = {"bits/dim": f"{report['bits_per_dim']:.4f}{error}"}
    rows |= {f"  {label}": f"{report[key]:.4f}" for key, label in BOUND_PARTS.items()}
    rows |= {"method": report["methods"]["bits_per_dim"], "time": f"{report['seconds']:.1f} s"}
    _show(report, settings.as_json, rows)


def _evaluate(settings: Any, quality: Any) -> None:
    rows = quality.summary()
    if quality.report["near_copies"] and not settings.neighbors:
        rows["Memorised"] += ". --neighbors FILE shows them"
    _show(quality.report, settings.as_json, rows)


def _ablation(settings: Any, rows: list[dict[str, Any]]) -> None:
    if settings.as_json:
        print(json.dumps({"rows": rows}))
        return
    lines = [("Predicts", "Loss", "Variance", "Bits/dim", "KID", "Paper's bits/dim", "Paper's FID")]
    for row in rows:
        ours = ("unstable", "")
        if row["kid"] is not None:
            ours = (f"{row['bits_per_dim']:.2f}", f"{row['kid']:.1f} ± {row['kid_spread']:.1f}")
        bits, fid = row["paper_bits_per_dim"], row["paper_fid"]
        papers = (f"{bits:.2f}" if bits else "", f"{fid:.2f}" if fid else "unstable")
        lines.append((row["prediction_type"], row["loss"], row["variance_type"], *ours, *papers))
    print(*_aligned(lines), sep="\n")
    print("The paper's figures are for a full-size run on CIFAR-10, so compare the order of the rows alone.")


def _figure(settings: Any, table: Any) -> None:
    if settings.name != "rate-distortion":
        return
    print("T − t + 1  rate (bits/dim)  distortion (RMSE)")
    rows = list(zip(*(table[column].tolist() for column in ("steps", "rate", "rmse")), strict=True))
    for steps, rate, rmse in rows[:: max(1, len(rows) // 10)]:
        print(f"{steps:9}  {rate:15.5f}  {rmse:17.3f}")


REPORTS: dict[str, Callable[[Any, Any], None]] = {
    "inspect": _inspect,
    "likelihood": _likelihood,
    "evaluate": _evaluate,
    "figure": _figure,
    "ablation": _ablation,
}
