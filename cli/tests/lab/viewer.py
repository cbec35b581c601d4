"""Opens the snapshots that `convert` writes with PyTorch's `_memory_viz.py`.

Usage: viewer.py ALLOCHECK VIEWER
"""

import lzma
import pickle
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

RECORDINGS = Path(__file__).parents[3] / "examples/recordings"
EXPANDABLE = "pytorch,expandable_segments:True"

allocheck, viewer = sys.argv[1], runpy.run_path(sys.argv[2])


def converted(source, *options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "out.pickle"
        subprocess.check_output([allocheck, "convert", source, path, *options])
        return pickle.loads(path.read_bytes())


def history(snapshot):
    return [(e["action"], e.get("addr"), e["size"]) for e in snapshot["device_traces"][0]]


for name in ("gpt2-fixed.default", "gpt2-oom.default", "gpt2-ring-buffer.default"):
    path = RECORDINGS / f"{name}.pickle.xz"
    real, ours = pickle.loads(lzma.decompress(path.read_bytes())), converted(path)
    assert viewer["segsum"](ours) == viewer["segsum"](real), name
    # A ring buffer may have dropped the first half of a free.
    assert history(ours)[-len(history(real)) :] == history(real), name

for arguments in (
    [RECORDINGS / "gpt2-oom.default.pickle.xz"],
    [RECORDINGS / "vit-prefetch-stream.default.pickle.xz", "--policy", EXPANDABLE],
    ["workload:holes", "--policy", "bfc"],
):
    snapshot = converted(*arguments)
    assert "total_reserved" in viewer["segsum"](snapshot)
    assert "cudaMalloc" in viewer["trace"](snapshot) or "segment_map" in viewer["trace"](snapshot)
    for plot in ("trace_plot", "segment_plot"):
        assert "<script" in viewer[plot](snapshot)
    for graph in ("segments", "memory"):
        assert viewer[graph](snapshot, format_flamegraph=str)
print("PyTorch's viewer opens them")
