"""Draws mean KL against file size, from the folders of `calibration.py`. It needs matplotlib.

python benchmarks/calibration_chart.py docs/calibration.svg SmolLM2-135M=folder pythia-160m=other
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import NullFormatter, ScalarFormatter

LINES = {"llama.cpp": "llama-imatrix and llama-quantize", "high": "--effort high", "max": "--effort max"}

out, *models = sys.argv[1:]
plt.rcParams["svg.fonttype"] = "none"
figure, (panels,) = plt.subplots(1, len(models), figsize=(4.5 * len(models), 3.6), layout="constrained", squeeze=False)
for panel, (title, folder) in zip(panels, (model.split("=") for model in models), strict=True):
    results = json.loads(Path(folder, "results.json").read_bytes())
    for writer, label in LINES.items():
        rows = sorted((row["MB"], row["like"], name) for name, row in results.items() if name.split()[0] == writer)
        panel.plot([row[0] for row in rows], [row[1] for row in rows], "o", label=label)
        for size, divergence, name in rows if writer == "llama.cpp" else ():
            panel.annotate(name.split()[1], (size, divergence), (0, 6), textcoords="offset points", ha="center", size=8)
    panel.set(title=title, xlabel="File size, MB", ylabel="Mean KL from the original", yscale="log")
    panel.margins(0.14)
    panel.set_yticks([each for each in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1) if each <= panel.get_ylim()[1]])
    panel.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
figure.savefig(out, metadata={"Date": None} if out.endswith(".svg") else None)
