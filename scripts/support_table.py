"""Writes the support table, and the rules of `auto`, into docs/providers.md.

Each mark of support is an adapter's own answer to a call on a pretended H100, so no GPU and no library is
needed. The last column is read from the reports of `verify` in benchmarks/results/. With `--check` nothing is
written, and the exit status says whether the page is current.
"""

import math
import re
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from attention_dispatch import masks, registry
from attention_dispatch.auto import rules
from attention_dispatch.conformance import Report
from attention_dispatch.masks.band import CAUSAL, OPEN, Band
from attention_dispatch.request import Request
from attention_dispatch.utils.files import write_atomically

ROOT = Path(__file__).resolve().parents[1]
PAGE, RESULTS = ROOT / "docs/providers.md", ROOT / "benchmarks/results"
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
# By the start of a provider's name. The rest are torch's or ours.
PACKAGES = {
    r".*_hub": ["kernels"],
    "flash_3": ["flash-attn-3", "fa3-fwd"],
    "flash_4": ["flash-attn-4"],
    "flash": ["flash-attn"],
    "xformers": ["xformers"],
    "transformer_engine": ["transformer-engine"],
    "sage": ["sageattention"],
    "fla": ["fla-core"],
    "triton|fp8$|sparse": ["triton"],
    "": ["torch"],
}
RULES = {
    "Any device": rules.FIRST,
    "Not an NVIDIA GPU": rules.NOT_NVIDIA,
    "Any NVIDIA GPU": rules.EVERY_GPU,
    "Hopper": rules.HOPPER,
    "Blackwell (sm_10x)": rules.BLACKWELL,
    "Other NVIDIA GPUs": rules.OTHER_GPUS,
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def causal_call(dim=128, dtype=torch.bfloat16, grad=False):
    qkv = (empty(2, 4, 256, dim, dtype=dtype).requires_grad_(grad) for _ in range(3))
    return Request(*qkv, scale=0.1, band=CAUSAL)


def probes():
    """Each adds one thing to a causal call, which every provider takes."""
    call = causal_call()
    return {
        "Backward": causal_call(grad=True),
        "Not causal": replace(call, band=OPEN),
        "Window": replace(call, band=Band(-16, 0)),
        "Key mask": replace(call, keep=empty(2, 1, 1, 256, dtype=torch.bool)),
        "Documents": replace(call, structure=masks.documents(torch.arange(256)[None] // 64)),
        "Any bool mask": replace(call, keep=empty(2, 4, 256, 256, dtype=torch.bool)),
        "Float mask": replace(call, bias=empty(2, 4, 256, 256)),
        "Dropout": replace(call, dropout_p=0.25),
        "Softcap": replace(call, softcap=20.0),
        "Sinks": replace(call, sinks=empty(4)),
        "score_mod": replace(call, score_mod=lambda score, *indices: score),
        "LSE": replace(call, return_lse=True),
    }


def support_row(name):
    provider = registry.find(name)
    adapter = provider.adapter
    options = adapter.Options() if hasattr(adapter, "Options") else None
    if hasattr(options, "min_seq"):
        options = adapter.Options(min_seq=0)

    def takes(request):
        return adapter.decline(request, options) is None

    dtypes = [label for label, dtype in DTYPES.items() if takes(causal_call(dtype=dtype))]
    widest = max(dim for dim in (64, 128, 192, 256, 512, 1024) if takes(causal_call(dim)))
    title = f"`{name}`" + (" (lossy)" if provider.lossy else "")
    marks = ["✓" if takes(request) else "" for request in probes().values()]
    return [title, " ".join(dtypes), "any" if widest == 1024 else str(widest), *marks]


def real_runs(name):
    packages = next(packages for start, packages in PACKAGES.items() if re.match(start, name))
    runs = set()
    for path in RESULTS.glob("verify*.json"):
        report = Report.model_validate_json(path.read_bytes())
        own = [x.status for x in report.outcomes if x.provider.partition(":")[0] == name]
        versions = report.environment.versions
        if "right" in own and not report.unfinished and "cuda" in versions:
            library = next(f"{package} {versions[package]}" for package in packages if package in versions)
            wrong = f" ({own.count('wrong')} wrong)" if "wrong" in own else ""
            runs.add(f"{library}, {report.environment.hardware.split()[1]}{wrong}")
    return "; ".join(sorted(runs)) or ("no" if packages[0] in ("torch", "triton") else "no: stand-in only")


def support_table():
    with (
        mock.patch.object(Request, "capability", (9, 0)),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
        mock.patch("attention_dispatch.backends.native_cudnn._cudnn_version", lambda: 91900),
        mock.patch("attention_dispatch.backends.hub._problem", lambda *source: None),
    ):
        names = [str(name) for name in registry.AttentionProvider if name != "auto"]
        rows = [[*support_row(name), real_runs(name)] for name in names]
    header = ["Provider", "Dtypes", "Head size", *probes(), "Run against the real library: version, GPU"]
    return markdown(header, rows)


def rules_table():
    shown = {row for group in RULES.values() for row in group}
    if not all(shown.issuperset(rules.rows_for(generation)) for generation in range(20)):
        sys.exit("auto/rules.py has rows that the table lacks; add their family to RULES")
    rows = [
        [
            "" if index else devices,
            row.call,
            ", ".join(f"`{name}`" for name in row.providers or ["native_math"]),
            row.reason,
        ]
        for devices, group in RULES.items()
        for index, row in enumerate(group)
    ]
    table = markdown(["On", "A call that", "Goes to", "Because"], rows)
    work = f"2<sup>{math.log2(rules.LONG_WORK):g}</sup>"
    sizes = f"both lengths reach {rules.LONG_ROWS:,}, and query elements × keys reach {work}"
    return f"{table}\n\nA call is *long* if {sizes}."


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    before = PAGE.read_text(encoding="utf-8")
    tables = {"support": support_table, "rules": rules_table}
    section = re.compile(r"^(<!-- (support|rules) -->\n).*?^<!-- end -->$", re.M | re.S)
    after = section.sub(lambda found: f"{found[1]}{tables[found[2]]()}\n<!-- end -->", before)
    if "--check" not in sys.argv:
        write_atomically(PAGE, after)
    elif after != before:
        sys.exit(f"{PAGE.name} is out of date; run: python scripts/support_table.py")
